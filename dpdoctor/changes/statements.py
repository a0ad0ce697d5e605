"""Small questions about statements, which the changes share."""

from __future__ import annotations

import libcst as cst

from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.source import Loop, Source, expressions_in, last_name, walk


def is_assignment(statement: cst.CSTNode) -> bool:
    parts = statement.body if isinstance(statement, cst.SimpleStatementLine) else [statement]
    return all(isinstance(part, cst.Assign | cst.AugAssign | cst.AnnAssign) for part in parts)


def calls_any(node: cst.CSTNode, *names: str) -> bool:
    return any(last_name(call) in names for call in walk(node, cst.Call))


def value_of(source: Source, target: cst.CSTNode) -> cst.BaseExpression | None:
    """Return the expression that is assigned to the target, unless that is unpacked from another."""
    values = expressions_in(source.statement_of(target))
    return next((value for value in values if flow.partner(source, value) is target), None)


def line_of(expression: cst.BaseExpression) -> cst.SimpleStatementLine:
    return cst.SimpleStatementLine([cst.Expr(expression)])


def set_up_place(source: Source, reference: cst.CSTNode) -> tuple[cst.CSTNode, bool] | None:
    """Return a statement beside which to set something up once for the object that a training line refers to.

    The second value says whether the new line goes after it. None if the file does not make the object.
    """
    code = source.code(reference)
    stores = [node for node in flow.stores_to(source, reference) if source.code(node) == code]
    stores = [node for node in stores if not isinstance(source.parent(node), cst.Param)]
    loops = [outer for outer in source.around_in_body(reference) if isinstance(outer, Loop)]
    if any(source.body_of(store) is source.body_of(reference) for store in stores):
        free = [loop for loop in loops if not any(source.holds(loop, store) for store in stores)]
        return (free[-1], False) if free else None
    if len({source.body_of(store) for store in stores}) != 1:
        return None
    last = max(stores, key=source.start)
    # The branches of an `if` may each make one. A script's `if __name__` holds its training too.
    around = [outer for outer in source.around_in_body(last) if isinstance(outer, cst.BaseStatement)]
    inner = [outer for outer in around if not (isinstance(outer, cst.If) and "__name__" in source.code(outer.test))]
    return source.statement_of(inner[-1]), True
