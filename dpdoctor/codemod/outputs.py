"""How the script takes apart what a wrapper returns."""

from __future__ import annotations

import libcst as cst

from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.source import NoPatch, Source, key_of


def unpacked(source: Source, call: cst.Call) -> list[cst.Name] | None:
    """Return the variables of `a, b = call` or `a, *b = call`, also with `[:2]`, or a line later through a name."""
    target = flow.partner(source, _leading_part(source, call))
    if isinstance(target, cst.Name):
        reads = [read for read in flow.readers(source, target) if not source.is_deleted(read)]
        is_next = len(reads) == 1 and source.statement_of(reads[0]) in source.siblings(source.statement_of(call))[1]
        if not is_next or _leading_part(source, call) is not call or _has_other_origins(source, reads[0], target):
            return None
        target = flow.partner(source, _leading_part(source, reads[0]))
    if not isinstance(target, cst.Tuple | cst.List):
        return None
    names = [element.value for element in target.elements if isinstance(element.value, cst.Name)]
    if len(names) < len(target.elements) or any(isinstance(part, cst.StarredElement) for part in target.elements[:-1]):
        raise NoPatch(f"{source.where(call)} stores the outputs where other code can read them.")
    return names


def _leading_part(source: Source, node: cst.BaseExpression) -> cst.BaseExpression:
    """Return `node[:2]` if that is how the node is used, or else the node."""
    match part := source.parent(node):
        case cst.Subscript(slice=[cst.SubscriptElement(slice=cst.Slice(lower=None, upper=cst.Integer(), step=None))]):
            return part
    return node


def _has_other_origins(source: Source, read: cst.Name, store: cst.Name) -> bool:
    others = (name for name in source.mentions(read) if source.is_stored(name) and name is not store)
    return any(source.start(store) < source.start(name) < source.start(read) for name in others)


def is_iterated(source: Source, names: list[cst.Name]) -> bool:
    """Return whether these variables are given the outputs as they are, and not a slice of them."""
    return not isinstance(getattr(source.own_line(names[0]).body[0], "value", None), cst.Subscript)


def is_unread(source: Source, part: cst.BaseExpression) -> bool:
    """Return whether the value only gets a name that no line reads."""
    target = flow.partner(source, part)
    return isinstance(target, cst.Name) and all(map(source.is_deleted, flow.readers(source, target)))


def parts_read(source: Source, call: cst.Call) -> dict[cst.Subscript | cst.Attribute, int | str]:
    """Return each `outputs[0]`, `outputs["loss"]` or `outputs.loss`, with its key.

    The whole must not be used otherwise.
    """
    target = flow.partner(source, call)
    wholes: list[cst.BaseExpression] = [*flow.readers(source, target)] if isinstance(target, cst.Name) else [call]
    parts: dict[cst.Subscript | cst.Attribute, int | str] = {}
    for whole in (found for found in wholes if not source.is_deleted(found)):
        part = source.parent(whole)
        key = part.attr.value if isinstance(part, cst.Attribute) else key_of(part)
        is_method = getattr(source.parent(part), "func", None) is part
        if not isinstance(part, cst.Subscript | cst.Attribute) or key is None or is_method or source.is_stored(part):
            raise NoPatch(f"The outputs feed other code, at {source.where(whole)}.")
        parts[part] = key
    return parts
