"""A small batch leaves a replica with one sample or none, and the replica fails."""

from __future__ import annotations

import math
from collections.abc import Iterator

from dpdoctor.analysis.batch import as_sum, torch_chunks
from dpdoctor.analysis.fix_text import at, comment, with_example
from dpdoctor.analysis.usage import under_trainer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.split_faults import (
    too_few_samples,
)

_EXAMPLE = "loader = torch.utils.data.DataLoader(dataset, batch_size, drop_last=True)"


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for inspected in inspected_passes(evidence.run):
        samples = too_few_samples(inspected)
        if samples is not None:
            rows = sum(inspected.chunks)
            is_last = rows == _last_batch_size(inspected)
            start = f"The last batch, of {rows}," if is_last else f"A batch of {rows}"
            message = f"{start} is split {as_sum(inspected.chunks)}. {_consequence(inspected, samples)}"
            fix = _drop_last_fix(inspected) if is_last else _batch_size_fix(inspected, samples)
            yield Diagnosis("error", inspected.record.site, message, fix)
        elif inspected.record.failure is None:
            yield from _predict_last_batch(inspected)


def _last_batch_size(inspected: InspectedPass) -> int | None:
    loader = inspected.loader
    if loader is None or loader.drop_last or not loader.samples or not loader.batch_size:
        return None
    return loader.samples % loader.batch_size if loader.samples > loader.batch_size else None


def _predict_last_batch(inspected: InspectedPass) -> Iterator[Diagnosis]:
    """Yield a warning if the loader's last batch, which the run did not reach, will fail."""
    record, loader, rows = inspected.record, inspected.loader, _last_batch_size(inspected)
    if not rows or loader is None or sum(inspected.chunks) != loader.batch_size or record.gpus < 2:
        return
    if record.loader in inspected.trace.observations.finished_loaders:
        return
    chunks = torch_chunks(rows, record.gpus)
    has_non_tensor_keywords = record.keywords and all(tensor.path.startswith("args") for tensor in record.tensors)
    if len(chunks) < record.gpus and has_non_tensor_keywords:
        samples = "none"
    elif 1 in chunks and record.needs_two_samples:
        samples = "one"
    else:
        return
    message = (
        f"The first epoch will end in an error, unless the script skips short batches. {loader.samples:,} samples in "
        f"batches of {loader.batch_size} leave a last batch of {rows}, split {as_sum(chunks)}. "
        f"{_consequence(inspected, samples)}"
    )
    yield Diagnosis("warning", record.site, message, _drop_last_fix(inspected), basis="predicted")


def _consequence(inspected: InspectedPass, samples: str) -> str:
    record = inspected.record
    if samples == "none":
        return (
            f"That fills fewer than the {record.gpus} GPUs, but the keyword `{', '.join(record.keywords)}` goes to "
            f"all of them, so a replica is started with no input."
        )
    layer = record.needs_two_samples
    if layer or (inspected.crash and "value per channel" in inspected.crash.message):
        return f"One replica gets a single sample, and {layer or 'batch normalisation'} cannot train on one."
    return "Only the replica with a single sample goes wrong. The usual reason is `squeeze()`."


def _drop_last_fix(inspected: InspectedPass) -> str:
    if under_trainer(inspected.trace):
        return comment("Set dataloader_drop_last=True in the TrainingArguments.")
    built_at = inspected.loader.built_at if inspected.loader else None
    return with_example(f"Add drop_last=True to the loader{at(built_at)}.", _EXAMPLE)


def _batch_size_fix(inspected: InspectedPass, samples: str) -> str:
    record = inspected.record
    gpus = record.gpus or len(inspected.chunks)
    size = max(2 if samples == "one" else 1, math.ceil(sum(inspected.chunks) / gpus)) * gpus
    prose = f"Use a batch of {size}, which is split {as_sum(torch_chunks(size, gpus))}."
    if samples == "none":
        prose += (
            f" Or pass `{', '.join(record.keywords)}` by position{at(record.site)}. A positional argument goes only "
            f"to the GPUs that get samples."
        )
    return comment(prose)


RULE = Rule("batch-too-small", "correctness", check)
