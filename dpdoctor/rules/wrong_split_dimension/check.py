"""Sequences are split or gathered along time, not along the batch."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.batch import as_sum, torch_chunks
from dpdoctor.analysis.fix_text import at, with_example
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.record import ReplicaOutput
from dpdoctor.strategies.dp.split_faults import (
    gathered_along_time,
    split_along_time,
)
from dpdoctor.units import format_shape

_DIM_EXAMPLE = "model = torch.nn.DataParallel(net, dim={dim})"
_TRANSPOSE_EXAMPLE = """\
def forward(self, inputs):
    ...
    return outputs.transpose(0, 1)
# In the training loop:
outputs = model(inputs).transpose(0, 1)"""


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for inspected in inspected_passes(evidence.run):
        if (output := gathered_along_time(inspected)) is not None:
            yield _diagnose_output(inspected, output)
        if (split := split_along_time(inspected)) is None:
            continue
        (tensor, layer), record = split, inspected.record
        chunks = torch_chunks(inspected.rows(tensor), record.gpus or len(tensor.chunks))
        message = (
            f"The argument `{inspected.argument_name(tensor.path)}` ({format_shape(tensor.shape.sizes)}) is split "
            f"along dimension {record.dim} into {as_sum(chunks)}, and that is time: `{layer.path}` ({layer.type}, "
            f"batch_first={layer.batch_first}) runs {layer.steps} steps of all {layer.batch} sequences on each GPU. "
            f"No context passes from one GPU's steps to the next GPU's."
        )
        dim, built_at = 1 - record.dim, inspected.wrapper.site if inspected.wrapper else None
        prose = (
            f"If dimension {record.dim} is meant to be the batch, build the {layer.type} with batch_first="
            f"{not layer.batch_first}. Otherwise give the wrapper{at(built_at)} "
            f"dim={dim}. Every tensor argument and output must then have its batch in dimension {dim}."
        )
        yield Diagnosis("error", record.site, message, with_example(prose, _DIM_EXAMPLE.format(dim=dim)))


def _diagnose_output(inspected: InspectedPass, output: ReplicaOutput) -> Diagnosis:
    record = inspected.record
    steps, rows, features = next(shape.sizes for shape in output.shapes if shape)
    message = (
        f"Each replica returns {format_shape((steps, rows, features))}, with its batch in dimension 1, and gather "
        f"joins these along time. The result is {format_shape((steps * record.replicas, rows, features))}, not "
        f"{format_shape((steps, sum(inspected.chunks), features))}."
    )
    prose = (
        f"Let {inspected.forward_name} return `output{output.path}` with its batch first, and transpose it back after "
        f"the call{at(record.site)}."
    )
    return Diagnosis("error", record.site, message, with_example(prose, _TRANSPOSE_EXAMPLE))


RULE = Rule("wrong-split-dimension", "correctness", check)
