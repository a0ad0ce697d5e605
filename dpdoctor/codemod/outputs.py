"""How the script takes apart what a wrapper returns."""

from __future__ import annotations

import libcst as cst

from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.source import NoPatch, Source, key_of


def unpacked(source: Source, call: cst.Call) -> list[cst.Name] | None:
    """Return the variables of `a, b = call`, or of `a, *b = call`."""
    target = flow.partner(source, call)
    if not isinstance(target, cst.Tuple | cst.List):
        return None
    names = [element.value for element in target.elements if isinstance(element.value, cst.Name)]
    if len(names) < len(target.elements) or any(isinstance(part, cst.StarredElement) for part in target.elements[:-1]):
        raise NoPatch(f"{source.where(call)} stores the outputs where other code can read them.")
    return names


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
