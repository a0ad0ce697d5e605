"""Makes all ranks take the same branch wherever a rank that took another would hang the rest, or part from them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.source import Loop, Source, key_of, keyword, last_name, walk
from dpdoctor.record.porting import Stack
from dpdoctor.strategies.ddp.porting.script import Script, called, loads_samples

_PURE = set(
    """abs all any bool ceil cos count endswith float floor get getattr hasattr int isinstance join keys len
    list lower max min range round split startswith str strip upper""".split()
)
_OF_THE_MACHINE = {"is_available", "device_count"}
_MUTATORS = {"append", "extend", "add", "update", "insert", "pop"}
_EXITS = {"exit", "_exit", "quit"}


class Decisions:
    def __init__(self, script: Script) -> None:
        self._script = script

    def keep_together(self, source: Source, node: cst.CSTNode, stack: Stack | None = None) -> None:
        """Have the ranks agree on each test that leads to the node, in its function and in those that call that."""
        script = self._script
        pending: list[flow.Place] = [(source, node), *script.along(stack or [])]
        while pending:
            source, node = pending.pop()
            if not script.once("together", node) or script.is_early(source, node):
                continue
            self._agree_around(source, node)
            if isinstance(function := source.body_of(node), cst.FunctionDef):
                for leaving in walk(function, cst.Return):
                    if source.body_of(leaving) is function and source.start(leaving) < source.start(node):
                        self._agree_around(source, leaving)
                pending += self._callers(source, function)

    def _callers(self, source: Source, function: cst.FunctionDef) -> list[tuple[Source, cst.Call]]:
        script, name = self._script, function.name.value
        owner = next((found for found in source.around(function) if isinstance(found, cst.ClassDef)), None)
        if owner is None or name not in ("__call__", "__init__"):
            # `model.train()` is no call of a function `train(epoch)`.
            needed = sum(param.default is None for param in function.params.params) - (owner is not None)
            calls = [found for found in script.calls(name) if self._may_call(*found, source)]
            return [
                (other, call) for other, call in calls if len(call.args) >= needed or any(a.star for a in call.args)
            ]
        built = script.calls(owner.name.value)
        names = [last_name(target) for other, call in built if (target := flow.partner(other, call))]
        return built if name == "__init__" else [found for name in filter(None, names) for found in script.calls(name)]

    def _may_call(self, source: Source, call: cst.Call, home: Source) -> bool:
        """Return False for a library's function of the same name, such as `json.load`, and for a data set's code."""
        package = source.imported_name(call.func).lstrip(".").partition(".")[0]
        is_own = not package or package in home.path.removesuffix(".py").split(os.sep)
        return is_own and not loads_samples(source, call)

    def _agree_around(self, source: Source, node: cst.CSTNode) -> None:
        for branch in _branches_around(source, node):
            if not self.is_steady(source, branch.test) and self._script.once("decision", branch):
                # A batch is most often skipped because something is wrong with it.
                skips = any(isinstance(found, cst.Continue) for found in _exits(branch.body))
                self._script.pass_through(source, branch.test, "on_any_rank" if skips else "agree")

    def agree_on_training(self) -> None:
        script = self._script
        for source, statement in script.training:
            self._agree_around(source, statement)
            self._doubt_caught_errors(source, statement)
        for loop, source in script.training_loops.items():
            for leaving in _exits(loop.body):
                nearest = next(found for found in source.around(leaving) if isinstance(found, Loop))
                if nearest in script.training_loops or not isinstance(leaving, cst.Break | cst.Continue):
                    self._agree_around(source, leaving)
        for source in script.sources_with(r"""\[['"]lr['"]\]\s*[-*/]?=[^=]"""):
            for item in walk(source.module, cst.Subscript):
                if key_of(item) == "lr" and source.is_stored(item):
                    self.keep_together(source, item)
        for source, call in script.calls("step") if script.sources_with("Plateau") else ():
            if call.args and re.search("sched|plateau|lr", source.code(call.func), re.IGNORECASE):
                self._agree_on_metric(source, call)

    def _doubt_caught_errors(self, source: Source, statement: cst.CSTNode) -> None:
        script = self._script
        for attempt in (found for found in source.around_in_body(statement) if isinstance(found, cst.Try)):
            in_loop = any(loop in script.training_loops for loop in source.around(attempt))
            for handler in attempt.handlers if in_loop and script.once("caught", attempt) else ():
                code = source.code(handler)
                ends = re.search(r"\b(raise|exit)\b", code) and "continue" not in code
                if not ends and not re.search("KeyboardInterrupt|StopIteration", code):
                    script.doubts.append(
                        f"{source.where(handler)} goes on after an error in a step. If only one rank meets it, the "
                        "others wait for that rank's gradients."
                    )

    def _agree_on_metric(self, source: Source, call: cst.Call) -> None:
        if not self.is_steady(source, metric := call.args[-1].value):
            name = self._script.helper("from_main")
            self._script.change(source, metric, lambda new: called(name, called("float", new)))
            self.keep_together(source, call)

    def is_steady(self, source: Source, node: cst.CSTNode, seen: set[object] | None = None) -> bool:
        """Return whether the value comes only from counters and settings, which are the same on all ranks."""
        seen = set() if seen is None else seen
        if node in seen:
            return True
        seen.add(node)
        if isinstance(node, cst.Call):
            name = last_name(node)
            parts = [arg.value for arg in node.args] + (
                [node.func.value] if isinstance(node.func, cst.Attribute) else []
            )
            return name in _OF_THE_MACHINE or (name in _PURE and all(self.is_steady(source, p, seen) for p in parts))
        if isinstance(node, cst.Name | cst.Attribute):
            if self._is_filled(source, node):
                return False
            stores = self._stores(source, node)
            if isinstance(node, cst.Attribute) and not stores:
                return self.is_steady(source, node.value, seen)
            return all(self._stores_steady(other, store, seen) for other, store in stores)
        return all(self.is_steady(source, child, seen) for child in node.children)

    def _is_filled(self, source: Source, node: cst.CSTNode) -> bool:
        """Return whether the script changes the value in place after its set-up."""
        name = last_name(node)
        changes: list[cst.CSTNode] = [
            found for found in source.attributes if found.attr.value in _MUTATORS and last_name(found.value) == name
        ]
        if isinstance(source.parent(node), cst.Subscript):
            items = walk(source.module, cst.Subscript)
            changes += (item for item in items if last_name(item.value) == name and source.is_stored(item))
        return any(not self._script.is_early(source, change) for change in changes)

    def _stores(self, source: Source, node: cst.Name | cst.Attribute) -> list[flow.Place]:
        if isinstance(node, cst.Name):
            return [(source, found) for found in source.mentions(node) if source.is_stored(found)]
        name = node.attr.value
        sources = self._script.sources_with(rf"\.{name}\b[^\n(]*[^=!<>]=[^=]")
        return [
            (other, a) for other in sources for a in other.attributes if a.attr.value == name and other.is_stored(a)
        ]

    def _stores_steady(self, source: Source, store: cst.CSTNode, seen: set[object]) -> bool:
        parent = source.parent(store)
        if isinstance(parent, cst.FunctionDef | cst.ClassDef | cst.ImportAlias | cst.AsName):
            return True
        if isinstance(parent, cst.Param):
            return self._is_given_steady(source, parent, seen)
        statement = source.statement_of(store)
        if isinstance(statement, cst.For):
            return self._counts(source, statement, store, seen)
        if self._script.is_early(source, store) or not self._runs_in_training(source, store):
            return True
        assignment = next((a for a in source.around(store) if isinstance(a, cst.Assign | cst.AugAssign)), None)
        tests = [branch.test for branch in _branches_around(source, store)]
        return assignment is not None and all(self.is_steady(source, n, seen) for n in (assignment.value, *tests))

    def _runs_in_training(self, source: Source, node: cst.CSTNode, depth: int = 0) -> bool:
        """Return False if all calls of the node's function are part of the set-up."""
        function = source.body_of(node)
        callers = self._callers(source, function) if isinstance(function, cst.FunctionDef) and depth < 4 else []
        if not callers or any(
            source.body_of(found) is function for other, found in self._script.training if other is source
        ):
            return True
        return any(
            not self._script.is_early(other, call) and self._runs_in_training(other, call, depth + 1)
            for other, call in callers
        )

    def _counts(self, source: Source, loop: cst.For, store: cst.CSTNode, seen: set[object]) -> bool:
        values = loop.iter
        while isinstance(values, cst.Call) and last_name(values) == "tqdm" and values.args:
            values = values.args[0].value
        if isinstance(values, cst.Call) and last_name(values) == "enumerate":
            return isinstance(loop.target, cst.Tuple) and loop.target.elements[0].value is store
        is_listed = isinstance(values, cst.List | cst.Tuple) or last_name(values) == "range"
        return last_name(values) == "trange" or (is_listed and self.is_steady(source, values, seen))

    def _is_given_steady(self, source: Source, parameter: cst.Param, seen: set[object]) -> bool:
        function = source.body_of(parameter)
        if parameter.name.value in ("self", "cls") or not isinstance(function, cst.FunctionDef):
            return True
        names = [found.name.value for found in function.params.params if found.name.value not in ("self", "cls")]
        place = names.index(parameter.name.value) if parameter.name.value in names else None
        given = ((other, keyword(call, parameter.name.value, place)) for other, call in self._callers(source, function))
        return all(self.is_steady(other, arg.value, seen) for other, arg in given if arg)


def _branches_around(source: Source, node: cst.CSTNode) -> Iterator[cst.If | cst.While]:
    for found in source.around_in_body(node):
        if isinstance(found, cst.If | cst.While) and not source.holds(found.test, node):
            yield found


def _exits(block: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Yield the statements and calls that leave a loop, but not those of the functions that the block defines."""
    for child in block.children:
        is_exit = isinstance(child, cst.Call) and last_name(child) in _EXITS
        if is_exit or isinstance(child, cst.Break | cst.Continue | cst.Return):
            yield child
        elif not isinstance(child, cst.FunctionDef | cst.ClassDef):
            yield from _exits(child)
