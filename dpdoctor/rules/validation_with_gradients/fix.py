"""Turns gradients off around the passes whose graphs nothing can use."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import libcst as cst

from dpdoctor.analysis.memory.graphs import unused_graphs
from dpdoctor.analysis.usage import is_trained
from dpdoctor.codemod import graphs
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.source import HarmfulFix, Loop, NoPatch, Source, expressions_in, root_of, walk
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import Call, DirectCall


def patches(case: Case) -> Iterator[Patch]:
    trained: list[Call | DirectCall] = []
    unused: list[Call | DirectCall] = []
    step = 1
    for trace in case.run.processes:
        ids = {found.call for found in unused_graphs(trace)}
        trained += [*filter(is_trained, trace.calls), *(call for call in trace.direct_calls if call.graphs_used)]
        unused += [call for call in trace.all_calls if call.id in ids and call.stack]
        step = max(step, min((span.step for span in trace.spans if span.call in ids), default=1))
    # A criterion that is given such a pass's output builds a graph only because of it.
    models = [call for call in unused if isinstance(call, Call) or call.trainable_bytes]
    training_lines = {site for call in trained for site in call.stack}
    calls = list({tuple(call.stack): call for call in models}.values())
    if not calls:
        raise NoPatch("These passes are made by a library, not by the script.")
    # Whole loops read best. Single lines affect the least code.
    for in_loops in (True, False):
        blocks = [_block_for(case, call, training_lines, in_loops) for call in calls]
        statements = {statement for _, statement, _ in blocks}
        blocks = [block for block in dict.fromkeys(blocks) if statements.isdisjoint(block[0].around(block[1]))]
        edits = {source: Edit(source) for source, _, _ in blocks}
        for source, statement, condition in blocks:
            _wrap(edits[source], statement, condition)
        changes = {path: content for edit in edits.values() for path, content in edit.result().items()}
        doubts = partial(graphs.doubts, case, blocks)
        summary = "The passes that nothing trains on run without gradients."
        yield Patch(summary, changes, step, doubts, has_narrower=in_loops)


def _block_for(case: Case, call: Call | DirectCall, training_lines: set[Site], in_loops: bool) -> graphs.Block:
    site = next((site for site in call.stack if site not in training_lines), None)
    if site != call.stack[0] and call.training is not False:
        raise HarmfulFix(f"Training runs {_named(call.stack[0])} too, and these passes are not in eval mode.")
    for shared in call.stack[: call.stack.index(site) if site else None]:
        if block := _as_backward_is(case, shared):
            return block
    if site is None:
        raise HarmfulFix(f"Training runs {_named(call.stack[0])} too, and no condition beside it says when.")
    source = case.files.source(site.file)
    line = _statement_at(source, site)
    for other, use in graphs.backward_passes(case, source, line):
        raise HarmfulFix(f"The result of {_named(site)} can reach the backward pass at {other.where(use)}.")
    return graphs.Block(source, _widened(case, source, line, training_lines) if in_loops else line, None)


def _named(site: Site) -> str:
    return f"{site.file}:{site.line}"


def _statement_at(source: Source, site: Site) -> cst.SimpleStatementLine:
    calls = source.calls_at(site.line)
    statement = source.own_line(calls[0]) if calls else None
    if statement is None or _suspends(statement):
        raise NoPatch(f"The statement at {_named(site)} cannot be put in a `with` block.")
    return statement


def _suspends(statement: cst.CSTNode) -> bool:
    """Return whether the statement yields or awaits, which would run other code without gradients."""
    return any(walk(statement, cst.Yield)) or any(walk(statement, cst.Await))


def _as_backward_is(case: Case, site: Site) -> graphs.Block | None:
    """Return a block with the condition of the backward pass, where one loop serves both phases."""
    source = case.files.source(site.file)
    try:
        line = _statement_at(source, site)
    except NoPatch:
        return None
    if graphs.carries_over(case, source, line):
        return None
    later = source.siblings(line)[1]
    for outer in source.around_in_body(line):
        later = [*later, *source.siblings(outer)[1]] if isinstance(outer, cst.With) else later
    uses = [use for _, use in graphs.backward_passes(case, source, line)]
    for guard in (found for found in later if isinstance(found, cst.If)):
        if uses and set(uses) <= set(walk(guard.body, cst.Call)) and not any(walk(guard.test, cst.Call)):
            stores = (
                store for name in expressions_in(guard.test) if root_of(name) for store in flow.stores_to(source, name)
            )
            if not any(source.start(line) <= source.start(store) < source.start(guard) for store in stores):
                return graphs.Block(source, line, _as_flag(source, guard.test))
    return None


def _as_flag(source: Source, test: cst.BaseExpression) -> str:
    """Return the test as a bool. `set_grad_enabled` takes nothing but a bool."""
    is_flag = isinstance(test, cst.Comparison) or (
        isinstance(test, cst.UnaryOperation) and isinstance(test.operator, cst.Not)
    )
    return source.code(test) if is_flag else f"bool({source.code(test)})"


def _widened(case: Case, source: Source, line: cst.BaseStatement, training_lines: set[Site]) -> cst.BaseStatement:
    """Return the outermost loop around the line that shows no need of a graph, or else the line."""
    chosen = line
    for loop in (outer for outer in source.around_in_body(line) if isinstance(outer, Loop)):
        trains = any(Site(source.shown, number) in training_lines for number in source.lines(loop))
        asks = any(graphs.requests(case, [(source, loop)]))
        if trains or asks or _suspends(loop) or any(graphs.backward_passes(case, source, loop)):
            break
        chosen = loop
    return chosen


def _wrap(edit: Edit, statement: cst.BaseStatement, condition: str | None) -> None:
    torch = edit.library("torch")
    # A caller may have turned gradients off already.
    manager = f"set_grad_enabled({torch}.is_grad_enabled() and {condition})" if condition else "no_grad()"
    item = cst.WithItem(cst.parse_expression(f"{torch}.{manager}"))
    edit.replace(
        statement,
        lambda inner: cst.With(
            [item], cst.IndentedBlock([inner.with_changes(leading_lines=[])]), leading_lines=inner.leading_lines
        ),
    )
