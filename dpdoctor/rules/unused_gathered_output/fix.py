"""Drops, inside each replica, the outputs that no line can read."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod import outputs
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.source import HarmfulFix, NoPatch, called
from dpdoctor.codemod.wrapping import Helper, rewrapped
from dpdoctor.record.trace import Call

_IF_NO_SEQUENCE = "if not isinstance(outputs, (tuple, list)):\n    return outputs"
_TRIMMED = '''\
def {name}(model):
    """The wrapper for one call that does not gather the unread outputs."""
    if not {check}:
        return model
    return {wrapper}
'''


def patches(case: Case) -> Iterator[Patch]:
    assert case.usage is not None
    typical = case.usage.typical
    source, call = case.wrapper_call(typical.site)
    edit = Edit(source)
    names = outputs.unpacked(source, call)
    lines = _by_key(edit, call, typical) if names is None else _by_place(edit, call, names, typical)
    if lines[0] == _IF_NO_SEQUENCE and not ((info := case.seen(call)) and info.name.startswith("builtins.")):
        # Hugging Face's model outputs are dicts that can be read by place.
        is_iterated = names is not None and outputs.is_iterated(source, names)
        to_tuple = f"if hasattr(outputs, {edit.literal('to_tuple')}):\n    outputs = outputs.to_tuple()"
        lines = [*[to_tuple] * (not is_iterated), *lines]
    body = [cst.parse_statement(line) for line in ("outputs = self.model(*args, **kwargs)", *lines)]
    purpose = "Returns only what the training loop reads, so that the rest is not gathered on one GPU."
    helper = Helper("ModelTrimmed", purpose, ["*args", "**kwargs"], body)
    check, wrapper = rewrapped(case, edit, call, helper, "model")
    edit.replace(
        called(call),
        f"{edit.helper('trimmed', _TRIMMED, call, check=check, wrapper=wrapper)}({source.code(called(call))})",
    )
    summary = "Each GPU returns only the outputs that the script reads."
    # It is refused unless no path can read the outputs, and it checks the wrapper as it runs.
    yield Patch(summary, edit.result(), typical.step, lambda coverage: (), keeps_outputs=False)


def _largest_unused(call: Call) -> str:
    """Return the first key on the way to the largest unused output."""
    path = max((output for output in call.outputs if not output.got_gradient), key=lambda output: output.bytes).path
    return re.sub(r"^\['?(.*?)'?\].*", r"\1", path)


def _by_place(edit: Edit, call: cst.Call, names: list[cst.Name], typical: Call) -> list[str]:
    source = edit.source
    reads = {name: [read for read in flow.readers(source, name) if not source.is_deleted(read)] for name in names}
    key = _largest_unused(typical)
    large = names[min(int(key), len(names) - 1)] if key.isdigit() else names[-1]
    kept = [name for name in names if reads[name]]
    is_left_out = key.isdigit() and int(key) >= len(names) and not outputs.is_iterated(source, names)
    if (reads[large] and not is_left_out) or not kept:
        raise HarmfulFix(
            f"`{large.value}` feeds other code, at {source.where(reads[large][0] if reads[large] else call)}."
        )
    if kept[-1] is names[-1] and isinstance(source.parent(names[-1]), cst.StarredElement):
        raise NoPatch(f"{source.where(call)} keeps any number of outputs.")
    return _keeping_places([names.index(name) for name in kept])


def _keeping_places(places: list[int]) -> list[str]:
    """Return code that keeps the outputs at these places.

    The others become None. Whatever else the model may come to return is passed on as it is.
    """
    is_kept = f"place == {places[0]}" if len(places) == 1 else f"place in {tuple(places)}"
    return [
        _IF_NO_SEQUENCE,
        f"return tuple(value if {is_kept} else None for place, value in enumerate(outputs))",
    ]


def _by_key(edit: Edit, call: cst.Call, typical: Call) -> list[str]:
    """Return code that drops the unread outputs.

    What is left keeps its keys and places, since another call may feed the same lines.
    """
    source, large = edit.source, _largest_unused(typical)
    named = outputs.parts_read(source, call)
    parts = {part: key for part, key in named.items() if not outputs.is_unread(source, part)}
    for part, key in parts.items():
        if str(key) == large:
            raise HarmfulFix(f"`{source.code(part)}` feeds other code, at {source.where(part)}.")
    places = sorted({key for key in parts.values() if isinstance(key, int)})
    if places and all(isinstance(key, int) for key in named.values()):
        return _keeping_places(places)
    if any(isinstance(key, int) for key in named.values()) or large.isdigit():
        raise NoPatch(f"The outputs of {source.where(call)} are read both by name and by place.")
    kept = f"{{key: value for key, value in outputs.items() if key != {edit.literal(large)}}}"
    by_attribute = any(isinstance(part, cst.Attribute) for part in named)
    if any(key == large and isinstance(part, cst.Subscript) for part, key in named.items()):
        if by_attribute:
            raise NoPatch(f"The outputs of {source.where(call)} are read both by key and as attributes.")
        # The line that names it must still find it.
        kept = f"{{**outputs, {edit.literal(large)}: None}}"
    return [
        "if not isinstance(outputs, dict):\n    return outputs",
        f"return type(outputs)(**{kept})" if by_attribute else f"return {kept}",
    ]
