"""Means over unequal counts are averaged as if they were equal."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from dpdoctor.analysis.advice.pass_code import PassCode
from dpdoctor.analysis.batch import as_sum
from dpdoctor.analysis.usage import under_trainer
from dpdoctor.record.run import Severity
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.record import ReplicaOutput

_TREAT_ALL_ALIKE = {"View", "UnsafeView", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Add", "Sub", "Neg"}


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for each in inspected_passes(evidence.run):
        for result in each.record.results:
            counts = result.counts
            if not counts or min(counts) <= 0 or not _is_averaged_evenly(each, result):
                continue
            by_rows = (
                len(counts) == len(each.chunks) and len({c / r for c, r in zip(counts, each.chunks, strict=True)}) == 1
            )
            what = "samples" if by_rows else "values" if result.ignored_target is None else "targets"
            ratio = max(counts) / min(counts)
            message = (
                f"The replicas return means over {as_sum(each.chunks if by_rows else counts)} {what}, and these get "
                f"equal weight in the loss. So one of the {what} on the emptiest GPU counts {ratio:.2f} times as much "
                f"as one on the fullest, and the gradients differ from one GPU's."
            )
            yield Diagnosis(_severity(each, ratio, by_rows), each.record.site, message, _fix(each, result, by_rows))


def _is_averaged_evenly(each: InspectedPass, result: ReplicaOutput) -> bool:
    calls = [call for call in each.trace.calls if (call.site, call.wrapper) == (each.record.site, each.record.wrapper)]
    for output in (output for call in calls for output in call.outputs if output.path == result.path):
        ops = itertools.dropwhile(_TREAT_ALL_ALIKE.__contains__, output.loss_ops)
        if next(ops, None) in ("Mean", "Sum"):
            return True
    return False


def _severity(each: InspectedPass, ratio: float, by_rows: bool) -> Severity:
    loader = each.loader
    if not by_rows:
        # Padding falls differently in each batch, so small differences even out.
        return "error" if ratio >= 2 else "warning" if ratio >= 1.25 else "note"
    is_last = loader and loader.samples and loader.batch_size and sum(each.chunks) == loader.samples % loader.batch_size
    return "note" if is_last or ratio < 1.1 else "error"


def _fix(each: InspectedPass, result: ReplicaOutput, by_rows: bool) -> str:
    code = PassCode(each)
    if under_trainer(each.trace):
        return (
            "# Let the model divide its summed loss by the whole batch's count, which the Trainer passes in:\n"
            "def forward(self, ..., num_items_in_batch=None, **kwargs):\n"
            '    loss = F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch\n'
            "TrainingArguments(..., average_tokens_across_devices=True)"
        )
    targets = [tensor for tensor in each.record.tensors if tensor.shape.dtype == "int64"]
    if by_rows:
        count = f"loss.new_tensor({code.first_input}.size({each.record.dim}))"
    elif result.ignored_target is not None:
        count = f"({code.name_inside(targets[-1].path) if targets else 'targets'} != {result.ignored_target}).sum()"
    else:
        count = "..."
    return (
        f"# In {each.module_type}.forward, where `loss` is a mean over `count` values:\n"
        f"count = {count}\nreturn (loss * count).view(1), count.view(1)\n"
        f"# In the training loop:\nsums, counts = {code.called}\nloss = sums.sum() / counts.sum()"
    )


RULE = Rule("mean-of-means", "correctness", check)
