"""Puts each pass under `no_sync`, except the last before an optimizer step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from dpdoctor.codemod import graphs, training
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.doubts import Doubts
from dpdoctor.codemod.process_group import framework_of
from dpdoctor.codemod.syntax.editing import Edit, operand
from dpdoctor.codemod.syntax.origins import origins
from dpdoctor.codemod.syntax.source import HarmfulFix, NoPatch, Source, last_name, root_of, walk
from dpdoctor.strategies.ddp.reducers import by_wrapper


def patches(case: Case) -> Iterator[Patch]:
    if framework_of(case):
        raise NoPatch("A framework runs this script, and has its own way to accumulate.")
    wrappers = by_wrapper(case.run)
    series = wrappers[0][0].reducer.repeated
    if len(wrappers) > 1 or series is None or not series.is_loop:
        raise NoPatch("The script has several wrappers, or its backward passes are at several lines.")
    source, backward = training.call_at(case, series.backward, "backward")
    last = _last_statement(source, backward)
    passes = [*training.from_forward_pass(case, source, last), last]
    model = _model(case, source, passes)
    guard = _guard(case, source, backward, passes)
    edit = Edit(source)
    nothing, name = edit.library("contextlib.nullcontext"), source.code(model)
    is_sure = all(_is_ddp(*place) for place in origins(case.sources, source, model))
    no_sync = f"{name}.no_sync" if is_sure else f"getattr({name}, {edit.literal('no_sync')}, {nothing})"
    item = cst.WithItem(cst.parse_expression(f"{nothing}() if {operand(source, guard.test)} else {no_sync}()"))
    # The script's own no_sync, which came too late, is replaced.
    body = [*passes[:-1], *(last.body.body if _is_no_sync(case, source, last) else [last])]  # type: ignore[attr-defined]
    body[0] = body[0].with_changes(leading_lines=[])
    edit.replace(passes[0], cst.With([item], cst.IndentedBlock(body), leading_lines=passes[0].leading_lines))  # type: ignore[attr-defined]
    for statement in passes[1:]:
        edit.remove(statement, keep="none")
    yield Patch(
        "DDP averages the gradients only in the last pass before each optimizer step.",
        edit.result(),
        series.steps + 1,
        lambda coverage: _doubts(case, source, passes, guard, coverage),
        defers_averaging=True,
    )


def _last_statement(source: Source, backward: cst.Call) -> cst.BaseStatement:
    """Return the backward pass's line, or the `with` block around it."""
    statement = source.statement_of(backward)
    while isinstance(outer := source.parent(block := source.parent(statement)), cst.With) and block is outer.body:
        statement = outer
    if not isinstance(source.parent(backward), cst.Expr) or source.parent(statement) is source.module:
        raise NoPatch(f"The backward pass at {source.where(backward)} is not a line of a loop.")
    return statement


def _is_ddp(source: Source, node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call) and source.imported_name(node.func).endswith("DistributedDataParallel")


def _is_no_sync(case: Case, source: Source, statement: cst.BaseStatement) -> bool:
    match statement:
        case cst.With(items=[cst.WithItem(item=item, asname=None)], body=cst.IndentedBlock()):
            parts = origins(case.sources, source, item)
            parts = [x for s, part in parts for x in origins(case.sources, s, getattr(part, "func", part))]
            names = {last_name(part) for _, part in parts}
            return "no_sync" in names and names <= {"no_sync", "nullcontext"}
    return False


def _model(case: Case, source: Source, passes: Sequence[cst.BaseStatement]) -> cst.BaseExpression:
    for call in (call for statement in passes for call in walk(statement, cst.Call)):
        info = case.seen(call.func)
        is_wrapper = info is not None and info.short_name == "DistributedDataParallel"
        if is_wrapper and root_of(call.func) and not training.rebinding(source, call.func, passes):
            return call.func
    raise NoPatch(f"The block of {source.where(passes[-1])} does not call the wrapper itself, by a name.")


def _guard(case: Case, source: Source, backward: cst.Call, passes: Sequence[cst.BaseStatement]) -> cst.If:
    """Return the `if` in which the optimizer steps. No other code may see the gradients, which are the rank's own."""
    later = source.siblings(passes[-1])[1]
    steps = [call for call in source.calls if training.is_optimizer_step(source, call)]
    guard = next((x for x in later if isinstance(x, cst.If) and any(source.holds(x.body, s) for s in steps)), None)
    if guard is None:
        raise NoPatch(f"No `if` after {source.where(backward)} says when the optimizer steps.")
    between = [*passes, *later[: later.index(guard)]]
    if any(last_name(call) != "len" for call in walk(guard.test, cst.Call)) or any(walk(guard.test, cst.NamedExpr)):
        raise NoPatch(f"The test at {source.where(guard)} calls something, so it cannot be made twice.")
    if store := training.rebinding(source, guard.test, between):
        raise NoPatch(f"Whether the optimizer steps is not known before {source.where(store)}.")
    inside = {node for _, node in graphs.with_named_callees(case, [(source, guard.body)])}
    for other, use in training.gradient_uses((other, other.module) for other in case.sources):
        function = other.body_of(use)
        is_helper = function in inside and all(
            there is source and source.holds(guard.body, call)
            for there in case.sources
            for call in there.calls
            if last_name(call) == last_name(getattr(function, "name", function))
        )
        if use is not backward and not is_helper and not (other is source and source.holds(guard.body, use)):
            raise HarmfulFix(f"{other.where(use)} can use gradients that no_sync has left unaveraged.")
    return guard


def _doubts(
    case: Case, source: Source, passes: Sequence[cst.BaseStatement], guard: cst.If, coverage: Coverage
) -> Iterator[str]:
    code = Doubts(case.sources, coverage).with_callees((source, statement) for statement in passes)
    stored = (node for other, function in code for node in walk(function, cst.Attribute) if other.is_stored(node))
    read = {name.value for name in walk(guard.test, cst.Name)}
    for node in stored:
        if node.attr.value in read:
            yield f"`{node.attr.value}` is set during the passes, and may decide whether the optimizer steps."
