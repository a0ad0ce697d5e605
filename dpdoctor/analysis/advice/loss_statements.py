"""Follows a script from its wrapper's call to its loss."""

from __future__ import annotations

import ast

from dpdoctor.analysis.advice.names import wrapper_call, wrapper_name
from dpdoctor.analysis.advice.statements import calls_in, names_bound, names_read, statement_at
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run

Assignment = ast.Assign | ast.AugAssign


def loss_statements(run: Run, usage: Usage, loss_sites: list[Site]) -> tuple[ast.Call, list[Assignment]]:
    """The statements from the wrapper's call to the loss, or a general pair if they cannot be followed."""
    call, first = wrapper_call(run, usage), statement_at(run, usage.typical.site)
    first = _as_assignment(first)
    if call is not None and isinstance(first, ast.Assign) and usage.typical.site is not None:
        chain: list[Assignment] = [first]
        derived = names_bound(first)
        file, line = usage.typical.site
        for site in sorted(site for site in loss_sites if site.file == file and site.line > line):
            statement = statement_at(run, site)
            # In `(loss * scale).backward()` the loss is complete already.
            if isinstance(statement, ast.Return) or (len(chain) == 1 and _is_only_the_call(first, call)):
                statement = _as_assignment(statement)
            repeats = statement is not None and ast.dump(statement) == ast.dump(chain[-1])
            if isinstance(statement, Assignment) and names_read(statement) & derived and not repeats:
                chain.append(statement)
                derived |= names_bound(statement)
        needed = _leading_to_backward(run, usage, chain)
        if needed and needed[0] is first and (len(needed) > 1 or not _is_only_the_call(first, call)):
            return call, needed
    general = ast.parse(f"outputs = {wrapper_name(run, usage)}(inputs)\nloss = criterion(outputs, targets)").body
    return calls_in(general[0])[0], [statement for statement in general if isinstance(statement, ast.Assign)]


def _is_only_the_call(statement: ast.Assign, call: ast.Call) -> bool:
    return ast.dump(statement.value) == ast.dump(call)


def _as_assignment(statement: ast.stmt | None) -> ast.stmt | None:
    """`return criterion(...)` and `criterion(...).backward()` name no loss, so they get one."""
    match statement:
        case (
            ast.Return(value=ast.expr() as value)
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Call() | ast.BinOp() as value, attr="backward")))
        ) if not isinstance(value, ast.Tuple) and "scaler" not in ast.unparse(value):
            return ast.parse(f"loss = {ast.unparse(value)}").body[0]
    return statement


def _leading_to_backward(run: Run, usage: Usage, chain: list[Assignment]) -> list[Assignment]:
    """Metrics are computed from the outputs too, but the loss does not depend on them."""
    backward = [statement_at(run, span.site) for span in usage.spans("loss-backward", usage.typical)]
    wanted = set().union(*(names_read(statement) for statement in backward if statement))
    if not any(wanted & names_bound(statement) for statement in chain):
        wanted = names_bound(chain[-1])
    needed: list[Assignment] = []
    for statement in reversed(chain):
        if names_bound(statement) & wanted:
            needed.insert(0, statement)
            wanted |= names_read(statement)
    return needed
