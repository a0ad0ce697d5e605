"""Part of the batch reaches every replica whole."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.advice.pass_code import PassCode
from dpdoctor.analysis.batch import as_sum
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.split_faults import UnsplitInput, unsplit_input
from dpdoctor.units import format_shape


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for each in inspected_passes(evidence.run):
        found = unsplit_input(each)
        if found is not None:
            describe = _about_list if found.member is None else _about_object
            yield Diagnosis("error", each.record.site, *describe(each, found, PassCode(each)))


def _about_list(each: InspectedPass, found: UnsplitInput, code: PassCode) -> tuple[str, str]:
    argument, replicas = found.argument, each.record.replicas
    name = code.name(argument.path)
    message = f"`{name}` is a {argument.type} of {argument.length}, and all {replicas} replicas get all of it. "
    if argument.read_from_start:
        message += (
            f"The rows are split {as_sum(each.chunks)}, and each replica reads the {argument.type} from its start, "
            f"so {sum(each.chunks[1:])} of the {argument.length} samples are paired with another sample's entry."
        )
    elif each.crash:
        message += f"The rows are split {as_sum(each.chunks)}, so the two no longer match, and the replica fails."
    else:
        message += f"Each returns {argument.length} rows, so {replicas * (argument.length or 0)} come back."
    if argument.item_type in ("int", "float", "bool"):
        fix = code.changing(argument.path, lambda value: f"torch.as_tensor({value})")
        return message, f"# A tensor is split with the batch.\n{fix}"
    if argument.item_type == "Tensor":
        fix = code.changing(argument.path, lambda value: f"torch.stack({value})")
        return message, f"# One tensor is split by sample. Pad the entries first if their shapes differ.\n{fix}"
    inside = code.name_inside(argument.path)
    fix = code.changing(argument.path, lambda value: f"({value}, torch.arange(len({value})))")
    return message, (
        f"# The rows' numbers are split with the batch.\n{fix}\n"
        f"# First thing in {each.module_type}.forward:\n{inside} = [{inside}[0][row] for row in {inside}[1].tolist()]"
    )


def _about_object(each: InspectedPass, found: UnsplitInput, code: PassCode) -> tuple[str, str]:
    argument, replicas = found.argument, each.record.replicas
    name, inside = code.name(argument.path), code.name_inside(argument.path)
    sizes = found.shape.sizes if found.shape else ()
    outcome = "It is neither split nor moved, and a replica fails on it." if each.crash else "Each computes all of it."
    message = (
        f"`{name}` is of type {argument.type}, which DataParallel does not look inside, so all {replicas} replicas "
        f"get the whole of `{name}{found.member}` ({format_shape(sizes)}). {outcome}"
    )
    if not found.member:
        return message, code.changing(argument.path, lambda value: f"torch.as_tensor({value})")
    if found.member.startswith("["):
        return message, "# A plain dict is split.\n" + code.changing(argument.path, lambda value: f"dict({value})")
    fields = list(dict.fromkeys(member[1:].partition(".")[0].partition("[")[0] for member in argument.arrays))

    def as_dict(value: str) -> str:
        if "(" in value:
            return f"vars({value})"
        return "{" + ", ".join(f"{field!r}: {value}.{field}" for field in fields) + "}"

    fix = code.changing(argument.path, as_dict)
    return message, f"# A plain dict is split. In {each.module_type}.forward, read {inside}[{fields[0]!r}].\n{fix}"


RULE = Rule("input-not-split", "correctness", check)
