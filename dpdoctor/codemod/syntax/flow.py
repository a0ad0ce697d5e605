"""Where a value can go, on any path: also on those that the run did not take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import libcst as cst

from dpdoctor.codemod.syntax.source import Block, Loop, NoPatch, Source, key_of, last_name, root_of, walk

Place = tuple[Source, cst.CSTNode]

ADDERS = {"append", "extend", "add", "insert", "update", "setdefault", "put"}


def readers(source: Source, binding: cst.Name) -> list[cst.Name]:
    """Return the mentions that may meet the value which `binding` stores. `del x` and `x += y` count."""
    for call in filter(_reads_names_by_text, source.calls):
        sees_it = source.body_of(call) is source.body_of(binding) or last_name(call) == "globals"
        lookup = source.parent(call)
        if sees_it and (not isinstance(lookup, cst.Subscript) or key_of(lookup) == binding.value):
            raise NoPatch(f"{source.where(call)} can read any variable, through {last_name(call)}().")
    return [
        name
        for name in source.mentions(binding)
        if (not source.is_stored(name) or isinstance(source.parent(name), cst.AugAssign))
        and meets(source, binding, name)
    ]


def _reads_names_by_text(call: cst.Call) -> bool:
    return isinstance(call.func, cst.Name) and last_name(call) in ("locals", "globals", "vars") and not call.args


def meets(source: Source, binding: cst.Name, read: cst.Name) -> bool:
    """Return whether the read may get the value that the binding stores, with no other surely between."""
    inner: cst.CSTNode = read
    for outer in source.around(read):
        if isinstance(outer, Block):
            for earlier in reversed(source.siblings(inner)[0]):
                if source.holds(earlier, binding):
                    return True
                if _surely_binds(source, earlier, read.value):
                    return False
        elif isinstance(outer, cst.For) and inner is outer.body and _binds(source, outer.target, read.value):
            return source.holds(outer.target, binding)
        elif isinstance(outer, cst.FunctionDef | cst.Lambda):
            is_local = getattr(source.owner(read), "node", None) is outer
            return not is_local or source.holds(outer.params, binding)
        elif source.holds(outer, binding) and _may_follow(source, outer, binding):
            return True
        inner = outer
    return source.body_of(binding) is not source.module


def _may_follow(source: Source, outer: cst.CSTNode, binding: cst.Name) -> bool:
    """Return whether one part of a statement can run after the part that has the binding."""
    if isinstance(outer, cst.If):
        return source.holds(outer.test, binding)
    if isinstance(outer, cst.With):
        return not source.holds(outer.body, binding)
    return isinstance(outer, Loop | cst.Try | cst.BaseComp | cst.Match)


def _binds(source: Source, node: cst.CSTNode, name: str) -> bool:
    return any(found.value == name and source.is_stored(found) for found in walk(node, cst.Name))


def _surely_binds(source: Source, statement: cst.CSTNode | None, name: str) -> bool:
    match statement:
        case cst.SimpleStatementLine(body=parts) | cst.SimpleStatementSuite(body=parts):
            targets = [target for part in parts for target in targets_of(part)]
            return any(_binds(source, target, name) for target in targets)
        case cst.IndentedBlock(body=inside):
            return any(_surely_binds(source, part, name) for part in inside)
        case cst.With(body=body) | cst.Else(body=body):
            return _surely_binds(source, body, name)
        case cst.If(body=body, orelse=orelse):
            return _surely_binds(source, body, name) and _surely_binds(source, orelse, name)
    return False


def targets_of(statement: cst.CSTNode) -> list[cst.BaseExpression]:
    if isinstance(statement, cst.Assign):
        return [target.target for target in statement.targets]
    return [statement.target] if isinstance(statement, cst.AnnAssign) and statement.value else []


def partner(source: Source, value: cst.CSTNode) -> cst.BaseExpression | None:
    """Return what the value is assigned to, as it is: `x` of `x = value`, or of `x, y = value, other`."""
    parent = source.parent(value)
    if len(targets := targets_of(parent)) == 1 and targets[0] is not value:
        return targets[0]
    if isinstance(parent, cst.Element) and isinstance(values := source.parent(parent), cst.Tuple):
        names = partner(source, values)
        if isinstance(names, cst.Tuple) and len(names.elements) == len(values.elements):
            return next(n.value for n, v in zip(names.elements, values.elements, strict=True) if v is parent)
    return None


def stores_to(source: Source, reference: cst.CSTNode) -> list[cst.CSTNode]:
    """Find every place that may give a reference, or something on the way to it, another value."""
    root = root_of(reference)
    assert root is not None
    found: list[cst.CSTNode] = [name for name in source.mentions(root) if source.is_stored(name)]
    labels = {part.attr.value for part in walk(reference, cst.Attribute)}
    found += [node for node in source.attributes if node.attr.value in labels and source.is_stored(node)]
    keyed = {source.code(part.value) for part in walk(reference, cst.Subscript)}
    return found + [
        n for n in walk(source.module, cst.Subscript) if source.is_stored(n) and source.code(n.value) in keyed
    ]


def changes_to(source: Source, reference: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Find mentions that may change its value in place: `x[0] = 1`, `x.add_(1)`, or `f(x)` as a statement."""
    for name in source.mentions(reference) if isinstance(reference, cst.Name) else ():
        for outer in source.around(name):
            if source.is_stored(outer) or last_name(outer).endswith("_"):
                yield name
            elif isinstance(outer, cst.Arg) and isinstance(source.parent(call := source.parent(outer)), cst.Expr):
                yield from [name] * (last_name(call) != "print")
            if not isinstance(outer, cst.Attribute | cst.Subscript):
                break


def callers(sources: Iterable[Source], function: cst.FunctionDef, home: Source) -> Iterator[tuple[Source, cst.Call]]:
    """Find the function's calls by name, which errs on the side of too many. `home` is the function's own file."""
    name = _called_as(home, function)
    return ((source, call) for source in sources for call in source.calls if last_name(call) == name)


def definitions(sources: Iterable[Source], call: cst.Call) -> Iterator[tuple[Source, cst.FunctionDef]]:
    for source in sources:
        yield from ((source, found) for found in source.functions if _called_as(source, found) == last_name(call))


def _called_as(source: Source, function: cst.FunctionDef) -> str:
    """Return its name, or for a constructor its class's."""
    if function.name.value != "__init__":
        return function.name.value
    return next((outer.name.value for outer in source.around(function) if isinstance(outer, cst.ClassDef)), "__init__")


def spread(sources: list[Source], start: Place, stops: Callable[[Source, cst.CSTNode], bool]) -> Iterator[Place]:
    """Yield every expression that the value may become part of, through variables, attributes and calls."""
    pending, seen = [start], {start[1]}
    while pending:
        source, node = pending.pop()
        if isinstance(node, cst.BaseExpression):
            if stops(source, node):
                continue
            yield source, node
        for place in _next_places(sources, source, node):
            if place[1] not in seen:
                seen.add(place[1])
                pending.append(place)


def _next_places(sources: list[Source], source: Source, node: cst.CSTNode) -> Iterator[Place]:
    parent = source.parent(node)
    if (target := partner(source, node)) is not None:
        yield from _readers_of(sources, source, target)
    elif isinstance(parent, cst.Assign):
        for target in targets_of(parent):
            yield from _readers_of(sources, source, target)
    elif isinstance(parent, cst.AugAssign | cst.For | cst.CompFor | cst.NamedExpr):
        yield from _readers_of(sources, source, parent.target)
    elif isinstance(parent, cst.Return | cst.Yield):
        if isinstance(function := source.body_of(parent), cst.FunctionDef):
            yield from _uses(sources, function, source)
    elif not isinstance(parent, cst.BaseStatement | cst.BaseSmallStatement):
        yield source, parent
    if isinstance(node, cst.Arg) and isinstance(parent, cst.Call):
        if last_name(parent) in ADDERS and isinstance(parent.func, cst.Attribute):
            yield from _readers_of(sources, source, parent.func.value)
        for other, function in definitions(sources, parent):
            for parameter in parameters_for(function, parent, node):
                yield from ((other, name) for name in readers(other, parameter.name))


def _uses(sources: list[Source], function: cst.FunctionDef, home: Source) -> Iterator[Place]:
    """Yield the function's calls, and whatever can be called in its place: an alias, or an object of its class."""
    yield from callers(sources, function, home)
    classes = (outer.name.value for outer in home.around_in_body(function) if isinstance(outer, cst.ClassDef))
    owner, name = next(classes, None), function.name.value
    for source in sources:
        if name in ("__call__", "forward"):
            yield from ((source, call) for call in source.calls if last_name(call) == owner)
        attributes = (node for node in source.attributes if node.attr.value == name)
        uses: list[cst.BaseExpression] = [node for node in attributes if owner or source.imported_name(node)]
        uses += [node for node in source.variables if node.value == name and not owner]
        yield from ((source, node) for node in uses if _is_taken_as_a_value(source, node))


def _is_taken_as_a_value(source: Source, node: cst.BaseExpression) -> bool:
    is_called = getattr(source.parent(node), "func", None) is node
    is_imported = any(isinstance(outer, cst.ImportAlias) for outer in source.around(node))
    return not (is_called or is_imported or source.is_stored(node))


def parameters_for(function: cst.FunctionDef, call: cst.Call, arg: cst.Arg) -> list[cst.Param]:
    parameters = [found for found in walk(function.params, cst.Param) if found.name.value not in ("self", "cls")]
    if arg.keyword is not None:
        return [found for found in parameters if found.name.value == arg.keyword.value or found.star == "**"]
    if any(other.star for other in call.args):
        return parameters
    place = next(place for place, other in enumerate(call.args) if other is arg)
    return parameters[place : place + 1] or parameters[-1:]


def _readers_of(sources: list[Source], source: Source, target: cst.CSTNode) -> Iterator[Place]:
    if isinstance(target, cst.Name):
        found = readers(source, target) if source.is_stored(target) else source.mentions(target)
        yield from ((source, name) for name in found)
    elif isinstance(target, cst.Attribute):
        for other in sources:
            alike = (node for node in other.attributes if node.attr.value == target.attr.value)
            yield from ((other, node) for node in alike if not other.is_stored(node))
    elif isinstance(target, cst.Subscript):
        yield from _readers_of(sources, source, target.value)
    elif isinstance(target, cst.Tuple | cst.List):
        for element in target.elements:
            yield from _readers_of(sources, source, element.value)
