"""Where a value can come from, on any path."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import libcst as cst

from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.source import Source, expressions_in, keyword, last_name, root_of, walk

_SAME_OBJECT = {"cuda", "to", "float", "half", "double", "bfloat16", "train", "eval"}


def origins(
    sources: list[Source],
    source: Source,
    node: cst.CSTNode,
    through: Callable[[Source, cst.CSTNode], bool] = lambda source, node: True,
) -> list[flow.Place]:
    """Return the expressions, definitions and imports that may have made it, through variables and calls.

    Only the code that `through` accepts is followed.
    """
    pending, seen, found = [(source, node)], {node}, []
    while pending:
        place = pending.pop()
        earlier = list(_steps_back(sources, *place))
        if not earlier:
            found.append(place)
        earlier = [step for step in earlier if through(*step)]
        pending += [step for step in earlier if step[1] not in seen]
        seen.update(step[1] for step in earlier)
    return found


def _steps_back(sources: list[Source], source: Source, node: cst.CSTNode) -> Iterator[flow.Place]:
    if isinstance(node, cst.IfExp):
        yield from ((source, node.body), (source, node.orelse))
    elif isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) and last_name(node) in _SAME_OBJECT:
        yield source, node.func.value
    elif isinstance(node, cst.Call):
        for other, function in flow.definitions(sources, node):
            returns = (found for found in walk(function, cst.Return) if other.body_of(found) is function)
            yield from ((other, found.value) for found in returns if found.value)
    elif isinstance(node, cst.Name | cst.Attribute) and source.is_stored(node):
        yield from _values_stored(sources, source, node)
    elif isinstance(node, cst.Name):
        for store in source.mentions(node):
            is_near = source.body_of(store) is source.body_of(node)
            if source.is_stored(store) and (flow.meets(source, store, node) if is_near else _lasts(source, store)):
                yield source, store
    elif isinstance(node, cst.Attribute) and root_of(node):
        for other in sources:
            alike = (found for found in other.attributes if found.attr.value == node.attr.value)
            for found in filter(other.is_stored, alike):
                # `trainer.model = ...` may set what a method reads as `self.model`.
                is_from_outside = last_name(node.value) == "self" != last_name(found.value)
                if other.code(found) != source.code(node) and not is_from_outside:
                    continue
                is_near = other is source and source.body_of(found) is source.body_of(node)
                if _lasts(other, found, node if is_near else None):
                    yield other, found


def _lasts(source: Source, store: cst.CSTNode, read: cst.CSTNode | None = None) -> bool:
    """Return False if its own block goes on to store another value, before the read if one is given."""
    for later in source.siblings(source.statement_of(store))[1]:
        if read is not None and source.holds(later, read):
            break
        if any(walk(later, cst.Return)):
            break
        targets = flow.targets_of(later.body[0]) if isinstance(later, cst.SimpleStatementLine) else []
        if source.code(store) in map(source.code, targets):
            return False
    return True


def _values_stored(sources: list[Source], source: Source, store: cst.CSTNode) -> Iterator[flow.Place]:
    parent = source.parent(store)
    if isinstance(parent, cst.Param) and isinstance(function := source.body_of(parent), cst.FunctionDef):
        parameters = [found for found in function.params.params if found.name.value not in ("self", "cls")]
        place = next((place for place, found in enumerate(parameters) if found is parent), None)
        given = [
            (other, keyword(call, parent.name.value, place)) for other, call in flow.callers(sources, function, source)
        ]
        yield from ((other, arg.value) for other, arg in given if arg)
        if parent.default and not (given and all(arg for _, arg in given)):
            yield source, parent.default
        return
    if isinstance(parent, cst.AssignTarget | cst.AnnAssign | cst.Element):
        values = expressions_in(source.statement_of(store))
        yield from ((source, value) for value in values if flow.partner(source, value) is store)
