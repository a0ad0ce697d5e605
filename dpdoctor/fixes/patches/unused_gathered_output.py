"""Drops, inside each replica, the outputs that no line can read."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from dpdoctor.fixes import outputs
from dpdoctor.fixes.base import Case, Patch
from dpdoctor.fixes.syntax import flow
from dpdoctor.fixes.syntax.editing import Edit, replaced
from dpdoctor.fixes.syntax.source import NoPatch
from dpdoctor.fixes.wrapping import Helper, add_wrapper
from dpdoctor.record.trace import Call

_FORWARD = "self.model(*args, **kwargs)"


def patches(case: Case) -> Iterator[Patch]:
    assert case.usage is not None
    typical = case.usage.typical
    source, call = case.wrapper_call(typical.site)
    edit = Edit(source)
    names = outputs.unpacked(source, call)
    lines = _by_key(edit, call, typical) if names is None else _by_place(edit, call, names, typical)
    body = [cst.parse_statement(line) for line in lines]
    purpose = "Returns only what the training loop reads, so that the rest is not gathered on one GPU."
    helper = Helper("trimmed", purpose, ["*args", "**kwargs"], body)
    edit.replace(call.func, add_wrapper(case, edit, call, helper, source.own_line(call)))
    summary = "Each GPU returns only the outputs that the script reads."
    yield Patch(summary, edit.result(), typical.step, keeps_outputs=False)


def _largest_unused(call: Call) -> str:
    """The first key on the way to it."""
    path = max((output for output in call.outputs if not output.got_gradient), key=lambda output: output.bytes).path
    return re.sub(r"^\['?(.*?)'?\].*", r"\1", path)


def _by_place(edit: Edit, call: cst.Call, names: list[cst.Name], typical: Call) -> list[str]:
    source = edit.source
    mentions = {name: flow.readers(source, name) for name in names}
    reads = {name: [read for read in found if not source.is_deleted(read)] for name, found in mentions.items()}
    key = _largest_unused(typical)
    large = names[min(int(key), len(names) - 1)] if key.isdigit() else names[-1]
    kept = [name for name in names if reads[name]]
    if reads[large] or not kept:
        raise NoPatch(
            f"`{large.value}` feeds other code, at {source.where(reads[large][0] if reads[large] else call)}."
        )
    if kept[-1] is names[-1] and isinstance(source.parent(names[-1]), cst.StarredElement):
        raise NoPatch(f"{source.where(call)} keeps any number of outputs.")
    target = flow.partner(source, call)
    assert target is not None
    returned = ", ".join(name.value for name in kept)
    edit.replace(target, returned)
    edit.forget(read for name in names if name not in kept for read in mentions[name])
    return [f"{source.code(target)} = {_FORWARD}", f"return {returned}"]


def _by_key(edit: Edit, call: cst.Call, typical: Call) -> list[str]:
    """What is left keeps its keys and places, since another call may feed the same lines."""
    source, large = edit.source, _largest_unused(typical)
    parts = outputs.parts_read(source, call)
    for part, key in parts.items():
        if str(key) == large:
            raise NoPatch(f"`{source.code(part)}` feeds other code, at {source.where(part)}.")
    if source.parent(call) in parts:
        edit.replace(source.parent(call), lambda part: part.value)
        return [f"return {source.code(replaced(source.parent(call), {call: cst.parse_expression(_FORWARD)}))}"]
    places = [key for key in parts.values() if isinstance(key, int)]
    if len(places) == len(parts) and places:
        kept = [f"outputs[{place}]" if place in places else "None" for place in range(max(places) + 1)]
        if "None" not in kept:
            return [f"return {_FORWARD}[:{len(kept)}]"]
        return [f"outputs = {_FORWARD}", f"return {', '.join(kept)}"]
    if places or large.isdigit():
        raise NoPatch(f"The outputs of {source.where(call)} are read both by name and by place.")
    kept_items = f"{{key: value for key, value in outputs.items() if key != {edit.literal(large)}}}"
    by_attribute = any(isinstance(part, cst.Attribute) for part in parts)
    return [
        f"outputs = {_FORWARD}",
        f"return type(outputs)(**{kept_items})" if by_attribute else f"return {kept_items}",
    ]
