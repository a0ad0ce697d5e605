"""A batch leaves a replica one sample or none, and that fails."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from dpdoctor.analysis.advice.pass_code import PassCode
from dpdoctor.analysis.advice.statements import unparsed, with_keyword
from dpdoctor.analysis.batch import as_sum, torch_chunks
from dpdoctor.analysis.usage import under_trainer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.split_faults import too_few_samples


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for each in inspected_passes(evidence.run):
        had = too_few_samples(each)
        if had is not None:
            rows = sum(each.chunks)
            is_last = rows == _last_batch(each)
            start = f"The last batch, of {rows}," if is_last else f"A batch of {rows}"
            message = f"{start} is split {as_sum(each.chunks)}. {_consequence(each, had)}"
            yield Diagnosis("error", each.record.site, message, _drop_last(each) if is_last else _fill(each, had))
        elif each.record.failure is None:
            yield from _foresee(each)


def _last_batch(each: InspectedPass) -> int | None:
    loader = each.loader
    if loader is None or loader.drop_last or not loader.samples or not loader.batch_size:
        return None
    return loader.samples % loader.batch_size if loader.samples > loader.batch_size else None


def _foresee(each: InspectedPass) -> Iterator[Diagnosis]:
    seen, loader, rows = each.record, each.loader, _last_batch(each)
    if not rows or loader is None or sum(each.chunks) != loader.batch_size or seen.gpus < 2:
        return
    if seen.loader in each.trace.observations.finished_loaders:
        return
    chunks = torch_chunks(rows, seen.gpus)
    only_settings = seen.keywords and all(tensor.path.startswith("args") for tensor in seen.tensors)
    if len(chunks) < seen.gpus and only_settings:
        had = "none"
    elif 1 in chunks and seen.needs_two_samples:
        had = "one"
    else:
        return
    message = (
        f"The first epoch will end in an error, unless the script skips short batches. {loader.samples:,} samples in "
        f"batches of {loader.batch_size} leave a last batch of {rows}, split {as_sum(chunks)}. "
        f"{_consequence(each, had)}"
    )
    yield Diagnosis("warning", seen.site, message, _drop_last(each), basis="predicted")


def _consequence(each: InspectedPass, had: str) -> str:
    if had == "none":
        return (
            f"That fills fewer than the {each.record.gpus} GPUs, but the keyword `{', '.join(each.record.keywords)}` "
            f"goes to all of them, so a replica is started with no input."
        )
    layer = each.record.needs_two_samples
    if layer or (each.crash and "value per channel" in each.crash.message):
        return f"One replica gets a single sample, and {layer or 'batch normalisation'} cannot train on one."
    return "The replica with a single sample goes wrong where the others do not; `squeeze()` is the usual reason."


def _drop_last(each: InspectedPass) -> str:
    if under_trainer(each.trace):
        return "TrainingArguments(..., dataloader_drop_last=True)"
    built = with_keyword(each.run, each.loader.built_at if each.loader else None, "loader", "drop_last", "True")
    return built or "DataLoader(..., drop_last=True)"


def _fill(each: InspectedPass, had: str) -> str:
    gpus, rows = each.record.gpus or len(each.chunks), sum(each.chunks)
    size = max(2 if had == "one" else 1, -(-rows // gpus)) * gpus
    advice = f"# Use a batch of {size}, which is split {as_sum(torch_chunks(size, gpus))}."
    code, names = PassCode(each), each.record.parameter_names
    if had == "none" and code.call is not None and code.statement is not None:
        call = code.call
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        following = names[len(call.args) : len(call.args) + len(given)]
        if set(following) == set(given) and not any(isinstance(arg, ast.Starred) for arg in call.args):
            call.args, call.keywords = [*call.args, *(given[name] for name in following)], []
            return f"# A positional setting goes only where there are samples.\n{unparsed(code.statement)}"
    built = with_keyword(each.run, each.loader.built_at if each.loader else None, "loader", "batch_size", str(size))
    return f"{advice}\n{built}" if built else f"{advice}\nbatch_size = {size}"


RULE = Rule("batch-too-small", "correctness", check)
