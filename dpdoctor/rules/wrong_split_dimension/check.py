"""Sequences are cut along time, not by sample."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.advice.pass_code import PassCode
from dpdoctor.analysis.advice.statements import with_keyword
from dpdoctor.analysis.batch import as_sum, torch_chunks
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.record import ReplicaOutput
from dpdoctor.strategies.dp.split_faults import gathered_along_time, split_along_time
from dpdoctor.units import format_shape


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for each in inspected_passes(evidence.run):
        if (result := gathered_along_time(each)) is not None:
            yield _about_output(each, result)
        if (cut := split_along_time(each)) is None:
            continue
        batch, layer = cut
        chunks = torch_chunks(each.rows(batch), each.record.gpus or len(batch.chunks))
        code, dim = PassCode(each), each.record.dim
        message = (
            f"`{code.name(batch.path)}` ({format_shape(batch.shape.sizes)}) is cut along dimension {dim} into "
            f"{as_sum(chunks)}, and that is time: `{layer.path}` ({layer.type}, batch_first="
            f"{layer.batch_first}) runs {layer.steps} steps of all {layer.batch} sequences on each GPU. No context "
            f"crosses from one stretch to the next."
        )
        built = with_keyword(each.run, each.wrapper.site if each.wrapper else None, "parallel", "dim", str(1 - dim))
        fix = (
            f"# Every tensor argument and output then has its batch in dimension {1 - dim}.\n"
            f"{built or f'{code.wrapper}.dim = {1 - dim}'}\n"
            f"# If dimension {dim} is the batch after all, build the {layer.type} with "
            f"batch_first={not layer.batch_first}."
        )
        yield Diagnosis("error", each.record.site, message, fix)


def _about_output(each: InspectedPass, result: ReplicaOutput) -> Diagnosis:
    steps, rows, features = next(shape.sizes for shape in result.shapes if shape)
    message = (
        f"Each replica returns {format_shape((steps, rows, features))}, with its batch second, and gather joins "
        f"these along time. The result is {format_shape((steps * each.record.replicas, rows, features))}, not "
        f"{format_shape((steps, sum(each.chunks), features))}."
    )
    fix = (
        f"# In {each.module_type}.forward, put the batch first:\nreturn output.transpose(0, 1)\n"
        f"# In the training loop, turn it back:\n{PassCode(each).called}{result.path}.transpose(0, 1)"
    )
    return Diagnosis("error", each.record.site, message, fix)


RULE = Rule("wrong-split-dimension", "correctness", check)
