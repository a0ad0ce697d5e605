"""Turns gradients off around the passes whose graphs nothing can use."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.analysis.memory.graphs import unused_graphs
from dpdoctor.analysis.usage import is_trained
from dpdoctor.fixes.base import Case, Patch
from dpdoctor.fixes.syntax import flow
from dpdoctor.fixes.syntax.editing import Edit
from dpdoctor.fixes.syntax.source import Loop, NoPatch, Source, expressions_in, last_name, root_of, walk
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import Call, DirectCall

_NEED_A_GRAPH = {"backward", "grad"}
_ASK_FOR_ONE = {*_NEED_A_GRAPH, "requires_grad_", "enable_grad", "set_grad_enabled", "retain_grad", "step"}
_CUT_THE_GRAPH = {"detach", "item", "tolist", "numpy", "argmax", "argmin", "size", "long", "int", "len", "eq"}


def patches(case: Case) -> Iterator[Patch]:
    trained: list[Call | DirectCall] = []
    unused: list[Call | DirectCall] = []
    step = 1
    for trace in case.run.processes:
        ids = {graphs.call for graphs in unused_graphs(trace)}
        trained += [*filter(is_trained, trace.calls), *(call for call in trace.direct_calls if call.graphs_used)]
        unused += [call for call in trace.all_calls if call.id in ids and call.stack]
        step = max(step, min((span.step for span in trace.spans if span.call in ids), default=1))
    # A criterion that is given such a pass's output builds a graph only because of it.
    models = [call for call in unused if isinstance(call, Call) or call.trainable_bytes]
    training_lines = {site for call in trained for site in call.stack}
    wrapped: dict[cst.BaseStatement, tuple[Source, str]] = {}
    for call in {tuple(call.stack): call for call in models}.values():
        site = next((site for site in call.stack if site not in training_lines), None)
        if site != call.stack[0] and call.training is not False:
            raise NoPatch(f"Training runs {_named(call.stack[0])} too, and these passes are not in eval mode.")
        if site is None:
            source, statement, manager = _as_backward_is(case, call.stack[0])
        else:
            source, manager = case.files.source(site.file), "no_grad()"
            statement = _without_training(case, source, site, training_lines)
        wrapped[statement] = source, manager
    if not wrapped:
        raise NoPatch("These passes are made by a library, not by the script.")
    edits = {source: Edit(source) for source, _ in wrapped.values()}
    for statement, (source, manager) in wrapped.items():
        if not any(outer in wrapped for outer in source.around(statement)):
            _wrap(edits[source], statement, manager)
    changes = {path: content for edit in edits.values() for path, content in edit.result().items()}
    yield Patch("The passes that nothing trains on run without gradients.", changes, step)


def _named(site: Site) -> str:
    return f"{site.file}:{site.line}"


def _statement_at(source: Source, site: Site) -> cst.SimpleStatementLine:
    calls = source.calls_at(site.line)
    statement = source.own_line(calls[0]) if calls else None
    if statement is None or _suspends(statement):
        raise NoPatch(f"The statement at {_named(site)} cannot be put in a `with` block.")
    return statement


def _suspends(statement: cst.CSTNode) -> bool:
    """Other code would run while gradients are off."""
    return any(walk(statement, cst.Yield)) or any(walk(statement, cst.Await))


def _as_backward_is(case: Case, site: Site) -> tuple[Source, cst.BaseStatement, str]:
    """One loop serves both phases, so gradients go by the condition that its backward pass has."""
    source = case.files.source(site.file)
    line = _statement_at(source, site)
    later = source.siblings(line)[1]
    for outer in source.around_in_body(line):
        later = [*later, *source.siblings(outer)[1]] if isinstance(outer, cst.With) else later
    uses = [use for _, use in _uses_of_graphs(case, source, line)]
    for guard in (found for found in later if isinstance(found, cst.If)):
        if uses and set(uses) <= set(walk(guard.body, cst.Call)) and not any(walk(guard.test, cst.Call)):
            stores = (
                store for name in expressions_in(guard.test) if root_of(name) for store in flow.stores_to(source, name)
            )
            if not any(source.start(line) <= source.start(store) < source.start(guard) for store in stores):
                is_flag = (
                    isinstance(guard.test, cst.Comparison | cst.UnaryOperation) or last_name(guard.test) == "training"
                )
                sight, test = case.seen(guard.test), source.code(guard.test)
                is_flag = is_flag or (sight is not None and sight.name == "builtins.bool" and not sight.varies)
                return source, line, f"set_grad_enabled({test if is_flag else f'bool({test})'})"
    raise NoPatch(f"Training runs {_named(site)} too, and no condition beside it says when.")


def _without_training(case: Case, source: Source, site: Site, training_lines: set[Site]) -> cst.BaseStatement:
    """The outermost loop around the line in which nothing can need a graph, or else the line alone."""
    line = _statement_at(source, site)
    for other, use in _uses_of_graphs(case, source, line):
        raise NoPatch(f"The result of {_named(site)} can reach the backward pass at {other.where(use)}.")
    chosen: cst.BaseStatement = line
    for loop in (outer for outer in source.around_in_body(line) if isinstance(outer, Loop)):
        trains = any(Site(site.file, number) in training_lines for number in source.lines(loop))
        if (
            trains
            or _suspends(loop)
            or _may_ask_for_graphs(case, loop, set())
            or any(_uses_of_graphs(case, source, loop))
        ):
            break
        chosen = loop
    return chosen


def _uses_of_graphs(case: Case, start: Source, statement: cst.BaseStatement) -> Iterator[flow.Place]:
    """The backward passes that something computed here can reach."""

    def stops(source: Source, node: cst.CSTNode) -> bool:
        # Not by what the survey saw: a variable that held 0 in this run may hold a loss in another.
        if isinstance(node, cst.Attribute):
            return last_name(node) in ("data", "shape")
        return isinstance(node, cst.Comparison) or (isinstance(node, cst.Call) and last_name(node) in _CUT_THE_GRAPH)

    for call in walk(statement, cst.Call):
        for source, node in flow.spread(case.sources, (start, call), stops):
            if isinstance(node, cst.Call) and last_name(node) in _NEED_A_GRAPH:
                yield source, node


def _may_ask_for_graphs(case: Case, code: cst.CSTNode, visited: set[cst.CSTNode]) -> bool:
    visited.add(code)
    for call in walk(code, cst.Call):
        functions = [function for _, function in flow.definitions(case.sources, call) if function not in visited]
        if last_name(call) in _ASK_FOR_ONE or any(_may_ask_for_graphs(case, found, visited) for found in functions):
            return True
    return False


def _wrap(edit: Edit, statement: cst.BaseStatement, manager: str) -> None:
    item = cst.WithItem(cst.parse_expression(f"{edit.library('torch')}.{manager}"))
    edit.replace(
        statement,
        lambda inner: cst.With(
            [item], cst.IndentedBlock([inner.with_changes(leading_lines=[])]), leading_lines=inner.leading_lines
        ),
    )
