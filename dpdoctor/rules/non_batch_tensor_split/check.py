"""A tensor that is not a batch is split like one."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.batch import as_sum, torch_chunks
from dpdoctor.analysis.fix_text import at, with_example
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.split_faults import (
    NonBatchSplit,
    non_batch_split,
)
from dpdoctor.units import counted, format_shape

_SCALAR_EXAMPLE = "outputs = model(inputs, scale.item())"
_STATE_EXAMPLE = """\
def forward(self, inputs, state):
    state = tuple(part.transpose(0, 1).contiguous() for part in state)
    ...
# In the training loop:
outputs = model(inputs, tuple(part.transpose(0, 1) for part in state))"""
_REPEAT_EXAMPLE = "outputs = model(inputs, torch.cat([table] * len(model.device_ids), model.dim))"


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for inspected in inspected_passes(evidence.run):
        split = non_batch_split(inspected)
        if split is not None:
            name = inspected.argument_name(split.tensor.path)
            yield Diagnosis(
                "error", inspected.record.site, _message(inspected, split, name), _fix(inspected, split, name)
            )


def _message(inspected: InspectedPass, split: NonBatchSplit, name: str) -> str:
    tensor, truncated = split.tensor, split.truncated
    if split.kind == "scalar":
        return f"The argument `{name}` is a tensor with no dimensions, which DataParallel tries to split and cannot."
    subject = f"The argument `{name}` ({format_shape(tensor.shape.sizes)})"
    if truncated is not None:
        rows = inspected.rows(truncated)
        return (
            f"{subject} is split into {counted(len(tensor.chunks), 'chunk')}, and "
            f"`{inspected.argument_name(truncated.path)}` into {as_sum(torch_chunks(rows, inspected.record.gpus))}. "
            f"The extra chunks are dropped, so {rows - sum(truncated.chunks)} of its {rows} rows reach no GPU."
        )
    what = "has its batch in dimension 1" if split.kind == "state" else "has no batch dimension"
    outcome = "fails on it" if inspected.crash else "computes with only that part"
    return (
        f"{subject} {what}, but is split along dimension {inspected.record.dim} like the batch "
        f"({as_sum(inspected.chunks)}). A replica gets {format_shape(inspected.chunk_shape(tensor))}, and {outcome}."
    )


def _fix(inspected: InspectedPass, split: NonBatchSplit, name: str) -> str:
    start = f"In the call{at(inspected.record.site)}, pass `{name}`"
    if split.kind == "scalar":
        prose = f"{start} as a Python number. If it needs a gradient, make it a parameter of the module instead."
        return with_example(prose, _SCALAR_EXAMPLE)
    if split.kind == "state":
        prose = (
            f"{start} with its batch first, and transpose it back in {inspected.forward_name}. Return a new state "
            f"with its batch first too. An LSTM's state has two parts."
        )
        return with_example(prose, _STATE_EXAMPLE)
    prose = (
        f"{start} repeated once for each GPU, so that every chunk is a full copy. If it never changes, it can be a "
        f"buffer of the module instead."
    )
    return with_example(prose, _REPEAT_EXAMPLE)


RULE = Rule("non-batch-tensor-split", "correctness", check)
