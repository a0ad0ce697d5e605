"""Finds the code that needs an autograd graph, or may, where a patch turns gradients off."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.doubts import Doubts
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.flow import Place
from dpdoctor.codemod.syntax.source import Source, expressions_in, last_name, walk

_NEED_A_GRAPH = {"backward", "grad"}
_ASK_ABOUT_ONE = {
    *_NEED_A_GRAPH,
    *"requires_grad requires_grad_ grad_fn retain_grad register_hook step".split(),
    *"enable_grad set_grad_enabled is_grad_enabled autograd func jacobian hessian vjp jacrev".split(),
}
_CUT_THE_GRAPH = {"detach", "item", "tolist", "numpy", "argmax", "argmin", "size", "long", "int", "len", "eq"}
# Libraries and methods that work alike with and without a graph.
_PLAIN_LIBRARIES = {"torch", "builtins", "math", "numpy", "time", "os", "logging", "warnings", "json", "sys"}
_RUN_ANYTHING = {"load", "eval", "exec", "getattr", "map", "next"}
_PLAIN_METHODS = {
    *_CUT_THE_GRAPH,
    *flow.ADDERS,
    *"cpu cuda to float half double bool clone contiguous view reshape flatten squeeze unsqueeze expand".split(),
    *"permute transpose t repeat flip masked_fill sum mean max min abs topk softmax log_softmax sigmoid clamp".split(),
    *"pow sqrt exp log dim numel type_as format join items keys values get write flush info warning debug".split(),
    *"add_scalar set_description set_postfix train eval state_dict".split(),
}


class Block(NamedTuple):
    """A statement that runs without gradients."""

    source: Source
    statement: cst.BaseStatement
    # The code of the condition on which it keeps them, if there is one.
    condition: str | None


def backward_passes(case: Case, start: Source, statement: cst.CSTNode) -> Iterator[Place]:
    """Yield the backward passes that something computed here can reach."""
    readers = _readers(case, [(start, call) for call in walk(statement, cst.Call)])
    return (
        (source, node) for source, node in readers if isinstance(node, cst.Call) and last_name(node) in _NEED_A_GRAPH
    )


def carries_over(case: Case, source: Source, line: cst.BaseStatement) -> bool:
    """Return whether a result of the line can reach a backward pass through a total that outlasts the loop's turn."""
    totals: list[Place] = []
    for other, node in _readers(case, [(source, call) for call in walk(line, cst.Call)]):
        parent, target = other.parent(node), flow.partner(other, node)
        target = parent.target if isinstance(parent, cst.AugAssign) else target
        if isinstance(node, cst.Call) and last_name(node) in flow.ADDERS:
            totals += ((other, arg.value) for arg in node.args)
        elif target is not None and (isinstance(parent, cst.AugAssign) or _mentions(node, target)):
            starts = (found for found in walk(other.body_of(node), cst.Assign) if found is not parent)
            fresh = (found for found in starts if any(_mentions(each, target) for each in flow.targets_of(found)))
            if other is not source or not any(
                source.start(line) <= source.start(f) < source.start(node) for f in fresh
            ):
                totals.append((other, node))
    return any(isinstance(node, cst.Call) and last_name(node) in _NEED_A_GRAPH for _, node in _readers(case, totals))


def _mentions(node: cst.CSTNode, reference: cst.BaseExpression) -> bool:
    return any(part.deep_equals(reference) for part in expressions_in(node))


def _readers(case: Case, values: Iterable[Place]) -> Iterator[Place]:
    def stops(source: Source, node: cst.CSTNode) -> bool:
        # Not by what the survey saw: a variable that held 0 in this run may hold a loss in another.
        if isinstance(node, cst.Attribute):
            return last_name(node) in ("data", "shape")
        return isinstance(node, cst.Comparison) or (isinstance(node, cst.Call) and last_name(node) in _CUT_THE_GRAPH)

    return (place for value in values for place in flow.spread(case.sources, value, stops))


def requests(case: Case, code: Iterable[Place]) -> Iterator[Place]:
    """Yield where the code, or a function that it names, uses autograd or asks about it. It need not have run."""
    for source, node in with_named_callees(case, code):
        names = (name for name in walk(node, cst.Name) if name.value in _ASK_ABOUT_ONE)
        for name in names:
            use = source.parent(name)
            if getattr(use, "attr", None) is name or getattr(use, "func", None) is name:
                yield source, use


def with_named_callees(case: Case, code: Iterable[Place]) -> list[Place]:
    found = list(code)
    for source, node in found:
        calls = (call for call in walk(node, cst.Call) if not _is_of_a_plain_library(source, call))
        named = dict.fromkeys(place for call in calls for place in flow.definitions(case.sources, call))
        found += [place for place in named if place not in found]
    return found


def _is_of_a_plain_library(source: Source, call: cst.Call) -> bool:
    parts = source.imported_name(call.func).split(".")
    return parts[0] in _PLAIN_LIBRARIES and _ASK_ABOUT_ONE.isdisjoint(parts) and parts[-1] not in _RUN_ANYTHING


def is_plain(source: Source, call: cst.Call) -> bool:
    is_method = isinstance(call.func, cst.Attribute) and last_name(call) in _PLAIN_METHODS
    return _is_of_a_plain_library(source, call) or is_method


def doubts(case: Case, blocks: list[Block], coverage: Coverage) -> Iterator[str]:
    def harmless(source: Source, node: cst.CSTNode) -> bool:
        """Return whether the code, and each function that it names, calls only what is known to need no graph."""
        calls = (
            (other, call) for other, part in with_named_callees(case, [(source, node)]) for call in walk(part, cst.Call)
        )
        return not any(requests(case, [(source, node)])) and all(
            is_plain(other, call) or is_followed(case, call) for other, call in calls
        )

    judge = Doubts(case.sources, coverage, harmless)
    statements: list[Place] = [(block.source, block.statement) for block in blocks]
    code = judge.with_callees(statements)
    yield from judge.unrun(code, "with the patch it would run without gradients")
    for source, use in requests(case, code):
        yield f"{source.where(use)} uses autograd (`{last_name(use)}`), and with the patch can run without gradients."
    yield from judge.other_callees(code)
    # Any container can take in such a layer later, with no change to a name that the block reads.
    layers = ((source, found) for source in case.sources for found in source.functions if found.name.value == "forward")
    for source, use in requests(case, (place for place in layers if not coverage.was_called(place[1]))):
        why = "a module that uses autograd can come to run without gradients"
        yield from judge.unrun([(source, source.statement_of(use))], why)

    results: list[Place] = [(source, call) for source, node in statements for call in walk(node, cst.Call)]
    for source, node in dict.fromkeys(_readers(case, results)):
        if isinstance(node, cst.Attribute) and last_name(node) in ("grad_fn", "requires_grad", "register_hook"):
            yield f"{source.where(node)} asks for the result's graph, which the patch takes away."
        elif isinstance(node, cst.Call) and not any(block.condition for block in blocks):
            yield from _reader_doubts(case, judge, coverage, source, node)
    for source, node in _readers(case, _kept(code[len(statements) :])):
        if isinstance(node, cst.Call) and last_name(node) in _NEED_A_GRAPH:
            yield f"The backward pass at {source.where(node)} can use a value that the patched passes keep."


def _reader_doubts(case: Case, judge: Doubts, coverage: Coverage, source: Source, call: cst.Call) -> Iterator[str]:
    """Yield the doubts about a call that is given a result with no graph."""
    if is_plain(source, call) or is_followed(case, call):
        return
    if not coverage.ran(source, call):
        yield from judge.unrun([(source, call)], "with the patch it would be given a result that has no graph")
    # An object's `__call__` or `forward`, into which a value cannot be followed by name.
    for other, use in requests(case, coverage.callees(source, call)):
        yield f"{other.where(use)} uses autograd (`{last_name(use)}`), and can be given a result that has no graph."
    yield from judge.other_callees([(source, call)], [(source, call)])


def is_followed(case: Case, call: cst.Call) -> bool:
    return any(flow.definitions(case.sources, call))


def _kept(functions: list[Place]) -> Iterator[Place]:
    """Yield the values that these functions leave in attributes and in containers."""
    for source, function in functions:
        for node in walk(function, cst.Assign):
            if any(
                isinstance(target, cst.Attribute | cst.Subscript) and _outlives(source, target)
                for target in flow.targets_of(node)
            ):
                yield source, node.value
        for call in walk(function, cst.Call):
            if (
                last_name(call) in flow.ADDERS
                and isinstance(call.func, cst.Attribute)
                and _outlives(source, call.func.value)
            ):
                yield from ((source, arg.value) for arg in call.args)


def _outlives(source: Source, target: cst.BaseExpression) -> bool:
    while isinstance(target, cst.Subscript):
        target = target.value
    return not isinstance(target, cst.Name) or source.is_global(target)
