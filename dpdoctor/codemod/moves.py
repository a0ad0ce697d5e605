"""Calls that move a tensor to a device."""

from __future__ import annotations

import libcst as cst

from dpdoctor.codemod.syntax.editing import with_arguments
from dpdoctor.codemod.syntax.source import keyword, last_name


def is_move(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) and last_name(node) in ("cuda", "to")


def unmoved(node: cst.BaseExpression) -> cst.BaseExpression:
    """Return `x` of `x.cuda()`. Anything else is returned as it is."""
    return (
        node.func.value
        if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) and is_move(node)
        else node
    )


def without_device(move: cst.Call) -> cst.BaseExpression:
    """Return what is left of `x.to(device, ...)`: a cast, or just `x`."""
    assert isinstance(move.func, cst.Attribute)
    dropped = [keyword(move, "device", 0), keyword(move, "non_blocking", 1 if last_name(move) == "cuda" else None)]
    rest = [arg for arg in move.args if not any(arg is other for other in dropped)]
    if not rest:
        return move.func.value
    return with_arguments(move, rest).with_changes(func=move.func.with_changes(attr=cst.Name("to")))
