"""A tensor that is not a batch is cut up like one."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dpdoctor.analysis.advice.pass_code import PassCode
from dpdoctor.analysis.batch import as_sum, torch_chunks
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.split_faults import NonBatchSplit, non_batch_split
from dpdoctor.units import counted, format_shape


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for each in inspected_passes(evidence.run):
        cut = non_batch_split(each)
        if cut is not None:
            code = PassCode(each)
            yield Diagnosis("error", each.record.site, _message(each, cut, code), _fix(each, cut, code))


def _message(each: InspectedPass, cut: NonBatchSplit, code: PassCode) -> str:
    tensor, truncated, name = cut.tensor, cut.truncated, code.name(cut.tensor.path)
    if cut.kind == "scalar":
        return f"`{name}` is a tensor with no dimensions. DataParallel cuts every tensor, and cannot cut this one."
    whole = f"`{name}` ({format_shape(tensor.shape.sizes)})"
    if truncated is not None:
        rows = each.rows(truncated)
        return (
            f"{whole} falls into {counted(len(tensor.chunks), 'piece')}, and `{code.name(truncated.path)}` into "
            f"{as_sum(torch_chunks(rows, each.record.gpus))}. The pieces left over are dropped, so "
            f"{rows - sum(truncated.chunks)} of its {rows} rows reach no GPU."
        )
    what = "has its batch in dimension 1" if cut.kind == "state" else "has no batch dimension"
    return (
        f"{whole} {what}, yet it is cut along dimension {each.record.dim} like the batch ({as_sum(each.chunks)}). "
        f"A replica gets {format_shape(each.chunk_shape(tensor))}"
        + (", and fails on it." if each.crash else ", and computes with only that part.")
    )


def _fix(each: InspectedPass, cut: NonBatchSplit, code: PassCode) -> str:
    path = cut.tensor.path
    if cut.kind == "scalar":
        return "# A number reaches every replica whole.\n" + code.changing(path, lambda value: f"{value}.item()")
    if cut.kind == "state":
        return _state_fix(each, path, code)
    dim = f", dim={each.record.dim}" if each.record.dim else ""
    name = re.findall(r"\w+", code.name(path))[-1]
    return (
        "# One copy for each GPU, so that every piece is the whole.\n"
        + code.changing(path, lambda value: f"torch.cat([{value}] * len({code.wrapper}.device_ids){dim})")
        + f"\n# Or keep a constant in the module: self.register_buffer({name!r}, {name})"
    )


def _state_fix(each: InspectedPass, path: str, code: PassCode) -> str:
    pair = next((whole for whole in each.record.whole if path.startswith(f"{whole.path}[") and whole.length == 2), None)
    path = pair.path if pair else path
    form = "tuple(part.transpose(0, 1){1} for part in {0})" if pair else "{0}.transpose(0, 1){1}"
    inside = code.name_inside(path)
    return (
        "# ForwardPass the state with its batch first, and return it that way too.\n"
        + code.changing(path, lambda value: form.format(value, ""))
        + f"\n# First thing in {each.module_type}.forward:\n{inside} = {form.format(inside, '.contiguous()')}"
    )


RULE = Rule("non-batch-tensor-split", "correctness", check)
