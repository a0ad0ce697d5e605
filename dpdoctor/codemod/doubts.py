"""Finds why a patch that passed its proof may still go wrong later in the run.

A patch names the code that it affects. All of that must have run, and nothing that did not run may change what it
calls or reads. Each function here yields sentences for the report, and the first makes the patch unsafe.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator

import libcst as cst

from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.flow import Place
from dpdoctor.codemod.syntax.origins import origins
from dpdoctor.codemod.syntax.source import Loop, Source, expressions_in, key_of, keyword, last_name, root_of, walk
from dpdoctor.record.basics import Site

# Whether code is right with the patch whatever values it meets, so that it need not have run.
Harmless = Callable[[Source, cst.CSTNode], bool]

_PICKS = {"getattr", "get", "choice", "next", "pop", "eval"}
_PRINTS = {"print", "format", "item", "len", "str", "round", "float", "int", "warn"}
# Calls that set an attribute, each with the place of its name.
_SETTERS = {"setattr": 1} | dict.fromkeys(
    "__setattr__ add_module register_module set_submodule register_buffer register_parameter".split(), 0
)
_ATTRIBUTE_TABLES = {"__dict__", "_modules", "_buffers", "_parameters"}
_CONTAINERS = {"Sequential", "ModuleList", "ModuleDict"}
_READ_ONLY = {"True", "False", "None"}


def only_reports(source: Source, node: cst.CSTNode) -> bool:
    """Return whether the line does no more than print or raise."""
    if not isinstance(node, cst.SimpleStatementLine | cst.SimpleStatementSuite):
        return (
            isinstance(node, cst.BaseExpression)
            and isinstance(source.statement_of(node), cst.SimpleStatementLine)
            and only_reports(source, source.statement_of(node))
        )
    return all(
        isinstance(part, cst.Raise | cst.Assert | cst.Pass)
        or (isinstance(part, cst.Expr) and {last_name(call) for call in walk(part, cst.Call)} <= _PRINTS)
        for part in node.body
    )


class Doubts:
    def __init__(self, sources: list[Source], coverage: Coverage, harmless: Harmless = only_reports) -> None:
        self._sources, self._coverage, self._harmless = sources, coverage, harmless
        self._run = coverage.run_name

    def with_callees(self, code: Iterable[Place]) -> list[Place]:
        """Return the code, and every function of the user's that ran beneath it."""
        code = list(code)
        return list(dict.fromkeys([*code, *(f for place in code for f in self._coverage.callees(*place))]))

    def unrun(self, code: Iterable[Place], why: str) -> Iterator[str]:
        """Yield the parts of the code that did not run.

        `why` ends the sentence, and says what the patch does to the code.
        """
        for source, node in code:
            for part in self._coverage.missed(source, node):
                if not self._harmless(source, part):
                    yield f"{_named(source, part)} did not run in {self._run}, and {why}."

    def other_paths(
        self, functions: list[Place], entry: Site | None, why: str, fixed: Collection[cst.CSTNode] = ()
    ) -> Iterator[str]:
        """Yield each way through these functions that the proof did not take, be it only past an `if`.

        `entry` is where the function begins that the patched call gives the same arguments every time.
        `fixed` are the tests that the patch's own checks decide.
        """
        for source, function in functions:
            is_entry = (
                entry is not None
                and source.path == os.path.realpath(entry.file)
                and begins_at(source, function, entry.line)
            )
            settled, dead = self._settled_choices(source, function, is_entry, fixed)
            for part in self._coverage.missed(source, function):
                if not any(source.holds(outer, part) for outer in dead):
                    yield from self.unrun([(source, part)], why)
            for choice in self._coverage.never_skipped(function):
                lines = choice.body.body if isinstance(choice.body, cst.IndentedBlock) else [choice.body]
                if choice not in settled and not all(only_reports(source, line) for line in lines):
                    yield f"The test at {_named(source, choice.test)} never failed in {self._run}, and {why}."

    def _settled_choices(
        self, source: Source, function: cst.CSTNode, is_entry: bool, fixed: Collection[cst.CSTNode]
    ) -> tuple[list[cst.CSTNode], list[cst.CSTNode]]:
        """Return the choices that are fixed or ask only whether an argument was given, and the code they rule out."""
        choices: list[cst.If | cst.IfExp] = [*walk(function, cst.If), *walk(function, cst.IfExp)]
        choices = [c for c in choices if c.test in fixed or (is_entry and _asks_for_an_argument(source, c.test))]
        dead: list[cst.CSTNode] = []
        for choice in choices:
            for side in filter(None, (choice.body, choice.orelse)):
                first = next(expressions_in(side), None)
                is_reached = self._coverage.ran(source, choice.test)
                dead += [side] * (is_reached and first is not None and not self._coverage.ran(source, first))
            if choice in self._coverage.never_skipped(choice) or getattr(choice, "orelse", None) in dead:
                # An `elif` rules out what follows its chain only if the tests before it are settled too.
                chain = itertools.takewhile(lambda outer: isinstance(outer, cst.If), (choice, *source.around(choice)))
                returns = any(source.parent(source.parent(found)) is choice.body for found in walk(choice, cst.Return))
                if returns and all(link in choices for link in chain):
                    dead += source.siblings(source.statement_of(choice))[1]
        return list(choices), dead

    def other_callees(
        self, code: list[Place], calls: Iterable[tuple[Source, cst.Call]] | None = None, has_modules: bool = True
    ) -> Iterator[str]:
        """Yield the ways in which a call, by default any in the code, can come to run something else than it did.

        Without `has_modules`, none of them reaches a module, so hooks cannot matter.
        """
        calls = [(s, call) for s, node in code for call in walk(node, cst.Call)] if calls is None else list(calls)
        calls = [(source, call) for source, call in calls if self._coverage.ran(source, call)]
        for source, call in calls:
            if not source.imported_name(call.func) or isinstance(call.func, cst.Attribute):
                yield from self.other_values(code, source, call.func)
            if isinstance(call.func, cst.Attribute):
                yield from self._other_methods(source, call)
        if calls and has_modules:
            yield from self._late_hooks()

    def other_values(self, code: list[Place], source: Source, node: cst.CSTNode) -> Iterator[str]:
        """Yield the ways in which an expression that the code reads can get a value that the proof did not see."""
        why = f"it can change `{_short(source, node)}` at {source.where(node)}"
        seen = origins(self._sources, source, node, self._coverage.ran)
        for other, origin in origins(self._sources, source, node):
            if last_name(origin) == "None" or self._is_in_unused_constructor(other, origin):
                continue
            if (other, origin) not in seen:
                if _is_torchs(other, origin) and self._harmless(other, origin):
                    continue
                yield f"{_named(other, origin)} did not {self._fate(other, origin)} in {self._run}, and {why}."
            elif self._is_picked(code, other, origin):
                yield f"{_named(other, origin)} can be another value each time, and {why}."
            elif not isinstance(origin, cst.Name | cst.Attribute):
                yield from self._unrun_choices(other, origin, why)
            elif (loop := _loop_that_binds(other, origin)) is not None:
                yield from self._late_entries(other, loop.iter, why)
        if isinstance(node, cst.Attribute):
            stores = self.late_stores({node.attr.value})
            # A meter's `self.sum += value` is no new `sum()` for a tensor.
            yield from self._unrun_stores((s for s in stores if not (_is_called(source, node) and _counts(s[1]))), why)
        elif isinstance(node, cst.Subscript):
            yield from self._late_entries(source, node.value, why)

    def _unrun_choices(self, source: Source, origin: cst.CSTNode, why: str) -> Iterator[str]:
        """Yield the parts of a value's origin that did not run.

        An object that is built once has all its arguments for good.
        """
        if not isinstance(origin, cst.Call):
            yield from self._unrun_stores([(source, origin)], why)
        elif _may_run_again(source, origin):
            yield from self.unrun([(source, origin)], why)

    def _fate(self, source: Source, origin: cst.CSTNode) -> str:
        return "reach the patched code" if self._coverage.ran(source, origin) else "run"

    def _is_picked(self, code: list[Place], source: Source, origin: cst.CSTNode) -> bool:
        """Return whether it is one of several values, which a key or a loop chooses without any branch."""

        def is_within(node: cst.CSTNode) -> bool:
            return any(other is source and source.holds(outer, node) for other, outer in code)

        def turns_within(name: cst.Name) -> bool:
            loops = (_loop_that_binds(source, store) for store in source.mentions(name) if source.is_stored(store))
            return all(loop is not None and is_within(loop) for loop in loops)

        if (loop := _loop_that_binds(source, origin)) is not None:
            # A loop inside the code has made all its turns, unless it is over a part of something.
            bounds = (name for part in walk(loop.iter, cst.Slice) for name in walk(part, cst.Name))
            return not is_within(loop) or any(bounds)
        if isinstance(origin, cst.Subscript) and key_of(origin) is None:
            keys = [name for part in origin.slice for name in walk(part, cst.Name)]
            is_whole = all(
                name in source.variables and not source.is_global(name) and turns_within(name) for name in keys
            )
            return _may_run_again(source, origin) and not is_whole
        return isinstance(origin, cst.Call) and last_name(origin) in _PICKS and _may_run_again(source, origin)

    def _late_entries(self, source: Source, container: cst.CSTNode, why: str) -> Iterator[str]:
        labels = {last_name(part) for part in expressions_in(container) if root_of(part)} - {"self", ""}
        return self.unrun_changes(labels, why)

    def unrun_changes(self, labels: set[str], why: str) -> Iterator[str]:
        """Yield the code that did not run, and can set an attribute of one of these names or change its entries."""
        for other in self._sources:
            adding = (call for call in other.calls if last_name(call) in flow.ADDERS)
            changed: list[tuple[cst.CSTNode, cst.CSTNode]]
            changed = [(call, call.func.value) for call in adding if isinstance(call.func, cst.Attribute)]
            changed += [(node, node.value) for node in walk(other.module, cst.Subscript) if other.is_stored(node)]
            for node, target in changed:
                if last_name(target) in labels and not self._is_in_unused_constructor(other, node):
                    yield from self._unrun_stores([(other, other.statement_of(node))], why)
        yield from self._unrun_stores(self.late_stores(labels), why)

    def _unrun_stores(self, lines: Iterable[Place], why: str) -> Iterator[str]:
        """Yield the lines that did not run, even harmless ones, which may still store a function that is not."""
        return Doubts(self._sources, self._coverage).unrun(lines, why)

    def _other_methods(self, source: Source, call: cst.Call) -> Iterator[str]:
        """Yield the ways in which another class's method of the same name can take the place of the one that ran."""
        receiver = cst.ensure_type(call.func, cst.Attribute).value
        is_variable = root_of(receiver) and last_name(receiver) != "self" and not source.imported_name(receiver)
        if is_variable and any(self._coverage.was_called(found) for _, found in flow.definitions(self._sources, call)):
            yield from self.other_values([(source, source.body_of(call))], source, receiver)

    def _late_hooks(self) -> Iterator[str]:
        for source in self._sources:
            for node in hooks_in(source):
                is_unused = self._is_in_unused_constructor(source, node) or self._coverage.cannot_run(source, node)
                if not self._coverage.ran(source, node) and not is_unused:
                    why = "can change what a module's call does"
                    yield f"{_named(source, node)} did not run in {self._run}, and {why}."

    def late_stores(self, labels: set[str]) -> Iterator[Place]:
        """Yield the statements that can set an attribute of one of these names, on any object that exists already."""
        for source in self._sources if labels else ():
            stores: list[cst.CSTNode] = [n for n in source.attributes if n.attr.value in labels and source.is_stored(n)]
            for node, name in _stores_by_name(source):
                stores += [node] * (name in labels if name else not self._coverage.ran(source, node))
            stores = [s for s in stores if not (_builds_self(source, s) or self._coverage.cannot_run(source, s))]
            yield from ((source, source.statement_of(s)) for s in stores if not self._fills_new_module(source, s))

    def _fills_new_module(self, source: Source, store: cst.CSTNode) -> bool:
        """Return whether the call adds to a local container of torch's that the run never built."""
        match store:
            case cst.Call(func=cst.Attribute(value=cst.Name() as owner)) if not source.is_global(owner):
                values = [getattr(source.parent(source.parent(name)), "value", None)
                          for name in source.mentions(owner) if source.is_stored(name)]  # fmt: skip
                return bool(values) and all(
                    isinstance(value, cst.Call)
                    and _is_torchs(source, value)
                    and last_name(value) in _CONTAINERS
                    and not self._coverage.ran(source, value)
                    for value in values
                )
        return False

    def other_state(self, code: list[Place]) -> Iterator[str]:
        """Yield the stores that did not run, to what the code reads from outside. A number is no harm."""
        why = "it changes a value that the patched code reads"
        # `other_callees` judges what is called.
        labels = {part.attr.value for s, node in code for part in walk(node, cst.Attribute) if not _is_called(s, part)}
        stores = list(self.late_stores(labels))
        for source, node in code:
            variables = set(source.variables).intersection(walk(node, cst.Name))
            for name in {name.value: name for name in variables}.values():
                outside = (n for n in source.mentions(name) if source.is_stored(n) and not source.holds(node, n))
                lines = map(source.statement_of, outside)
                stores += ((source, line) for line in lines if isinstance(line, cst.SimpleStatementLine))
            for part in walk(node, cst.Subscript):
                if isinstance(part.value, cst.Attribute) or (
                    isinstance(part.value, cst.Name) and source.is_global(part.value)
                ):
                    yield from self._late_entries(source, part.value, why)
        stores.sort(key=lambda place: (place[0].path, place[0].start(place[1])))
        yield from self.unrun((place for place in stores if not _stores_a_number(place[1])), why)

    def other_settings(
        self, code: list[Place], fixed: Collection[cst.CSTNode] = (), has_modules: bool = True
    ) -> Iterator[str]:
        """Yield the ways in which a loss that is not taken apart can come to reduce its samples in another way.

        `fixed` are the arguments that the patch checks. Without `has_modules`, the code calls no other criterion.
        """
        for source in self._sources:
            for call in source.calls:
                is_loss = any(word in last_name(call).lower() for word in ("loss", "entropy", "kl_div"))
                is_affected = any(other is source and source.holds(outer, call) for other, outer in code)
                builds_one = has_modules and is_loss and last_name(call)[0].isupper()
                if is_affected or (builds_one and not self._coverage.cannot_run(source, call)):
                    yield from self._unsettled(source, call, is_loss, fixed)
        for source, node in code:
            for part in walk(node, cst.BinaryOperation):
                divisors = origins(self._sources, source, part.right) if isinstance(part.operator, cst.Divide) else []
                names = {last_name(call) for _, origin in divisors for call in walk(origin, cst.Call)}
                # The graph takes such a number for a constant.
                if names & {"item", "int", "float", "len"} and names & {"sum", "nonzero", "count_nonzero"}:
                    yield f"{_named(source, part)} divides by a count that depends on the data."
        labels = {"reduction", "ignore_index", "weight", "dim"}
        if not has_modules:
            parts = ((s, part) for s, node in code for part in walk(node, cst.Attribute))
            labels &= {part.attr.value for s, part in parts if part not in fixed and not _is_called(s, part)}
        for source, line in self.late_stores(labels):
            if not self._coverage.ran(source, line) or _may_run_again(source, line):
                yield f"{_named(source, line)} can change how the loss joins its samples."

    def _unsettled(
        self, source: Source, call: cst.Call, is_loss: bool, fixed: Collection[cst.CSTNode]
    ) -> Iterator[str]:
        reduction = keyword(call, "reduction")
        # Only a mean counts its targets and their weights.
        counts_nothing = reduction is not None and source.code(reduction.value)[1:-1] in ("none", "sum")
        for arg in call.args:
            name = last_name(arg.keyword or arg)
            if arg.value in fixed or (counts_nothing and name in ("ignore_index", "weight")):
                continue
            found = origins(self._sources, source, arg.value) if arg.keyword else []
            if name in ("reduction", "ignore_index"):
                names = {part.value for _, origin in found for part in walk(origin, cst.Name)}
                varies = len({other.code(origin) for other, origin in found}) > 1 or not names <= _READ_ONLY
            elif is_loss and name == "weight":
                is_picked = any(self._is_picked([], other, origin) for other, origin in found)
                varies = is_picked or len({last_name(origin) == "None" for _, origin in found}) > 1
            else:
                varies = is_loss and arg.star == "**"
            if varies:
                yield f"It suits the loss as it was here, but {_named(source, arg.value)} can choose another way."

    def _is_in_unused_constructor(self, source: Source, node: cst.CSTNode) -> bool:
        """Return whether the node is in a constructor that never ran. A line that calls it is judged by itself."""
        constructor = _constructor_of(source, node)
        return constructor is not None and not self._coverage.was_called(constructor)


def hooks_in(source: Source) -> Iterator[cst.CSTNode]:
    """Yield the code that gives a module a hook, or another `forward`."""
    for call in source.calls:
        if last_name(call).startswith("register_") and last_name(call).endswith("_hook"):
            yield from [call] * any(word in last_name(call) for word in ("forward", "backward"))
    yield from (node for node in source.attributes if node.attr.value == "forward" and source.is_stored(node))


def _stores_by_name(source: Source) -> Iterator[tuple[cst.CSTNode, str | None]]:
    """Yield the code that sets an attribute without spelling `a.b =`, with the name if that is written out."""
    for call in source.calls:
        if (place := _SETTERS.get(last_name(call))) is not None:
            name = keyword(call, "name", place)
            yield call, name.value.raw_value if name and isinstance(name.value, cst.SimpleString) else None
    tables: list[cst.CSTNode] = [node for node in source.attributes if node.attr.value in _ATTRIBUTE_TABLES]
    for table in (*tables, *(call for call in source.calls if last_name(call) == "vars")):
        use = source.parent(table)
        if isinstance(use, cst.Subscript) and source.is_stored(use):
            yield use, key if isinstance(key := key_of(use), str) else None
        elif last_name(use) in flow.ADDERS:
            yield use, None


def _builds_self(source: Source, store: cst.CSTNode) -> bool:
    """Return whether the store is a constructor's, on its own object or on a part of the module that it builds."""
    constructor = _constructor_of(source, store)
    if constructor is None:
        return False
    owners = [store.args[0].value] if isinstance(store, cst.Call) and last_name(store) == "setattr" else []
    owner = [*owners, getattr(getattr(store, "func", store), "value", store)][0]
    has_forward = any(found.name.value == "forward" for found in walk(source.parent(constructor), cst.FunctionDef))
    names = [name.value for name in walk(owner, cst.Name) if name.value not in _ATTRIBUTE_TABLES]
    return names[:1] == ["self"] and (has_forward or len(names) == 1)


def begins_at(source: Source, function: cst.CSTNode, line: int) -> bool:
    """Return whether the function begins at this line. Python counts a function's decorators among its lines."""
    return any(source.lines(part)[0] == line for part in (function, *getattr(function, "decorators", ())))


def _asks_for_an_argument(source: Source, test: cst.BaseExpression) -> bool:
    match test:
        case cst.Comparison(
            left=cst.Name() as name,
            comparisons=[cst.ComparisonTarget(operator=cst.Is() | cst.IsNot(), comparator=cst.Name(value="None"))],
        ):
            stores = [store for store in source.mentions(name) if source.is_stored(store)]
            return len(stores) == 1 and isinstance(source.parent(stores[0]), cst.Param)
    return False


def _is_torchs(source: Source, node: cst.CSTNode) -> bool:
    return source.imported_name(node.func if isinstance(node, cst.Call) else node).startswith("torch.nn.")


def _constructor_of(source: Source, node: cst.CSTNode) -> cst.FunctionDef | None:
    body = source.body_of(node)
    return body if isinstance(body, cst.FunctionDef) and body.name.value == "__init__" else None


def _loop_that_binds(source: Source, node: cst.CSTNode) -> cst.For | cst.CompFor | None:
    loops = (outer for outer in source.around_in_body(node) if isinstance(outer, cst.For | cst.CompFor))
    return next((loop for loop in loops if source.holds(loop.target, node)), None)


def _may_run_again(source: Source, node: cst.CSTNode) -> bool:
    """Return False for set-up code: outside loops in a constructor, in `main` or at the top level."""
    body = source.body_of(node)
    sets_up = body is source.module or (isinstance(body, cst.FunctionDef) and body.name.value in ("__init__", "main"))
    return not sets_up or any(isinstance(outer, Loop | cst.BaseComp) for outer in source.around_in_body(node))


def _is_called(source: Source, node: cst.CSTNode) -> bool:
    return getattr(source.parent(node), "func", None) is node


def _counts(line: cst.CSTNode) -> bool:
    """Return whether the line stores a number or the result of arithmetic, neither of which can be called."""
    match line:
        case cst.SimpleStatementLine(
            body=[cst.AugAssign(value=value) | cst.Assign(value=cst.BinaryOperation() as value)]
        ):
            # Two `Sequential`s can be added.
            return not any(last_name(call)[:1].isupper() for call in walk(value, cst.Call))
    return _stores_a_number(line)


def _stores_a_number(line: cst.CSTNode) -> bool:
    match line:
        case cst.SimpleStatementLine(body=[cst.Assign(value=value) | cst.AugAssign(value=value)]):
            return isinstance(value, cst.Integer | cst.Float)
    return False


def _short(source: Source, node: cst.CSTNode) -> str:
    lines = (line.strip() for line in source.code(node).splitlines())
    code = next((line for line in lines if line and not line.startswith("#")), "").removesuffix(":")
    return code if len(code) <= 60 else f"{code[:57]}..."


def _named(source: Source, node: cst.CSTNode) -> str:
    return f"{source.where(node)} (`{_short(source, node)}`)"
