"""The replicas' means are over unequal counts, and the loss gives them equal weight."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from dpdoctor.analysis.batch import as_sum
from dpdoctor.analysis.fix_text import at, comment, with_example
from dpdoctor.analysis.usage import under_trainer
from dpdoctor.record.run import Severity
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.record import ReplicaOutput

_EXAMPLE = """\
def forward(self, inputs, targets):
    ...
    total = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    count = (targets != -100).sum()
    return total.view(1), count.view(1)
# In the training loop:
totals, counts = model(inputs, targets)
loss = totals.sum() / counts.sum()"""

# Autograd nodes that leave every replica's mean with the same weight.
_UNIFORM_OPS = {"View", "UnsafeView", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Add", "Sub", "Neg"}


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for inspected in inspected_passes(evidence.run):
        chunks = inspected.chunks
        for output in inspected.record.results:
            counts = output.counts
            if not counts or min(counts) <= 0 or not _is_averaged_evenly(inspected, output):
                continue
            by_rows = len(counts) == len(chunks) and len({c / r for c, r in zip(counts, chunks, strict=True)}) == 1
            what = "samples" if by_rows else "values" if output.ignored_target is None else "targets"
            ratio = max(counts) / min(counts)
            message = (
                f"The replicas return means over {as_sum(chunks if by_rows else counts)} {what}, and these get equal "
                f"weight in the loss. So one of the {what} on the GPU with the fewest counts {ratio:.2f} times as much "
                f"as one on the GPU with the most, and the gradients differ from one GPU's."
            )
            yield Diagnosis(
                _severity(inspected, ratio, by_rows), inspected.record.site, message, _fix(inspected, output)
            )


def _is_averaged_evenly(inspected: InspectedPass, output: ReplicaOutput) -> bool:
    """Return whether the loss takes a plain mean or sum of the gathered output."""
    record = inspected.record
    calls = [call for call in inspected.trace.calls if (call.site, call.wrapper) == (record.site, record.wrapper)]
    for gathered in (gathered for call in calls for gathered in call.outputs if gathered.path == output.path):
        ops = itertools.dropwhile(_UNIFORM_OPS.__contains__, gathered.loss_ops)
        if next(ops, None) in ("Mean", "Sum"):
            return True
    return False


def _severity(inspected: InspectedPass, ratio: float, by_rows: bool) -> Severity:
    loader, rows = inspected.loader, sum(inspected.chunks)
    if not by_rows:
        # Padding falls differently in each batch, so small differences even out.
        return "error" if ratio >= 2 else "warning" if ratio >= 1.25 else "note"
    is_last = loader and loader.samples and loader.batch_size and rows == loader.samples % loader.batch_size
    return "note" if is_last or ratio < 1.1 else "error"


def _fix(inspected: InspectedPass, output: ReplicaOutput) -> str:
    if under_trainer(inspected.trace):
        return comment(
            f"Let {inspected.forward_name} take **kwargs, sum its loss, and divide that by the `num_items_in_batch` "
            f"that Trainer then passes. Set average_tokens_across_devices=True in the TrainingArguments."
        )
    count = "the values in it" if output.ignored_target is None else f"the targets that are not {output.ignored_target}"
    return with_example(
        f"Let {inspected.forward_name} return the loss as a sum, with the number of {count}. Divide the totals after "
        f"the call{at(inspected.record.site)}.",
        _EXAMPLE,
    )


RULE = Rule("mean-of-means", "correctness", check)
