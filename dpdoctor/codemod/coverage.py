"""Marks each statement and each side of each condition, so that a run can say which of them it reached."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import libcst as cst

from dpdoctor.codemod.syntax.editing import Replacement, applied, replaced
from dpdoctor.codemod.syntax.flow import Place
from dpdoctor.codemod.syntax.source import Body, Source, last_name, walk
from dpdoctor.codemod.syntax.unused import unused_definitions
from dpdoctor.record.proof import REACHED, Answers

_Line = cst.SimpleStatementLine | cst.SimpleStatementSuite


class Coverage:
    def __init__(self, sources: Sequence[Source], run_name: str = "the proof") -> None:
        # Ends the words "did not run in".
        self.run_name = run_name
        self._numbers: dict[cst.CSTNode, int] = {}
        # Of each `if` with no `else`: the number of the mark that runs when its test fails.
        self._skips: dict[cst.If, int] = {}
        self._count = itertools.count()
        # Each function, by the number of its first mark.
        self._functions: dict[int, Place] = {}
        self._changes: dict[Source, dict[cst.CSTNode, Replacement]] = {source: {} for source in sources}
        self._reached: set[int] = set()
        # By file and line: the functions that ran beneath it, each with whether a wrapper was running.
        self._beneath: dict[tuple[str, int], set[tuple[int, bool]]] = defaultdict(set)
        for source in sources:
            self._mark_all(source)

    def _mark_all(self, source: Source) -> None:
        begun: set[cst.CSTNode] = {source.module}
        for node in _branches(source.module):
            number = self._numbers[node] = next(self._count)
            body = source.body_of(node)
            is_first = body not in begun and source.holds(body.body, node)  # type: ignore[attr-defined]
            if is_first:
                begun.add(body)
                self._functions[number] = source, body
            self._changes[source][node] = _marker(cst.parse_expression(f"{REACHED}({number}{', True' * is_first})"))
            choice = source.parent(node)
            if isinstance(choice, cst.If) and choice.test is node and choice.orelse is None:
                self._skips[choice] = next(self._count)
                self._changes[source][choice] = _skip_marker(cst.parse_expression(f"{REACHED}({self._skips[choice]})"))

    def texts(self, others: Mapping[cst.CSTNode, Replacement]) -> dict[str, str]:
        """Return the marked files, with these other changes too. Every line keeps its number."""
        texts = {}
        for source, marks in self._changes.items():
            both = {node: _in_turn(others[node], marks[node]) for node in others.keys() & marks.keys()}
            texts[source.path] = replaced(source.module, {**marks, **others, **both}).code
        return texts

    def take(self, answers: Sequence[Answers]) -> None:
        self._reached.clear()
        self._beneath.clear()
        for found in answers:
            self._reached.update(found.reached)
            for number, callers in found.reached.items():
                for caller in callers:
                    line = os.path.realpath(caller.site.file), caller.site.line
                    self._beneath[line].add((number, caller.in_wrapper))

    def ran(self, source: Source, node: cst.CSTNode) -> bool:
        """Return whether the run reached the node. A parameter counts as reached."""
        for outer in (node, *source.around(node)):
            if outer in self._numbers:
                return self._numbers[outer] in self._reached
            if outer is not node and isinstance(outer, Body):
                break
        return True

    def cannot_run(self, source: Source, node: cst.CSTNode) -> bool:
        """Return whether the node is in a function of a definition that nothing names and that did not run."""
        if self.ran(source, node) or source.body_of(node) is source.module:
            return False
        *_, definition, _ = node, *source.around(node)
        return definition in self._unused and not any(map(self.was_called, walk(definition, cst.FunctionDef)))

    @cached_property
    def _unused(self) -> set[cst.CSTNode]:
        return unused_definitions(list(self._changes))

    def missed(self, source: Source, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """Yield the outermost parts of the node that did not run."""
        pending = [node]
        if not self.ran(source, node):
            yield pending.pop()
        while pending:
            part = pending.pop()
            if part in self._numbers and self._numbers[part] not in self._reached:
                yield part
            else:
                pending += reversed(part.children)

    def never_skipped(self, node: cst.CSTNode) -> list[cst.If]:
        """Return each `if` in the node that has no `else`, and whose test held whenever it ran."""
        choices = (choice for choice in walk(node, cst.If) if choice in self._skips)
        return [c for c in choices if self._numbers[c.test] in self._reached and self._skips[c] not in self._reached]

    def was_called(self, function: cst.CSTNode) -> bool:
        return any(found is function and number in self._reached for number, (_, found) in self._functions.items())

    def callees(self, source: Source, node: cst.CSTNode, outside_wrapper: bool = False) -> list[Place]:
        """Return the user's functions that ran beneath the node's lines, through any library, hook or thread.

        `outside_wrapper` leaves out those that ran inside a DataParallel's call. There is no way to ask for only those:
        on one GPU the wrapper's own code does not run, and an empty answer would raise no doubt.
        """
        seen = (found for line in source.lines(node) for found in self._beneath[source.path, line])
        numbers = {number for number, inside in seen if not (outside_wrapper and inside)}
        functions = (self._functions[number] for number in sorted(numbers))
        return [
            (other, function)
            for other, function in functions
            if other is not source or not source.holds(function, node)
        ]


def _branches(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Yield, in the order in which they begin, the lines and expressions that can be reached or missed on their own."""
    pending: list[tuple[cst.CSTNode, bool]] = [(node, False)]
    while pending:
        node, is_branch = pending.pop()
        if is_branch or (isinstance(node, _Line) and not _must_come_first(node)):
            yield node
        if not _cannot_be_marked(node):
            parts = _conditional_parts(node)
            pending += ((child, child in parts) for child in reversed(node.children))


def _conditional_parts(node: cst.CSTNode) -> Sequence[cst.CSTNode]:
    match node:
        case cst.If(test=part) | cst.While(test=part) | cst.CompIf(test=part) | cst.For(iter=part):
            return [part]
        case cst.WithItem(item=part) | cst.Match(subject=part) | cst.BooleanOperation(right=part):
            return [part]
        case cst.Lambda(body=part) | cst.DictComp(value=part):
            return [part]
        case cst.ListComp(elt=part) | cst.SetComp(elt=part) | cst.GeneratorExp(elt=part):
            return [part]
        case cst.IfExp(body=one, orelse=other):
            return [one, other]
    return []


def _must_come_first(line: _Line) -> bool:
    """Return whether it is a docstring or a `__future__` import, which a mark before it would spoil."""
    match line.body:
        case [cst.Expr(value=cst.SimpleString() | cst.ConcatenatedString()), *_]:
            return True
        case [cst.ImportFrom(module=cst.Name(value="__future__")), *_]:
            return True
    return False


def _cannot_be_marked(node: cst.CSTNode) -> bool:
    """Return whether a mark would change the node.

    Numba compiles a function's bytecode, and `f"{x=}"` prints its own text.
    """
    if isinstance(node, cst.FunctionDef):
        return any(last_name(found.decorator).endswith(("jit", "vectorize")) for found in node.decorators)
    return isinstance(node, cst.FormattedStringExpression) and node.equal is not None


def _marker(mark: cst.BaseExpression) -> Replacement:
    def marked(node: Any) -> cst.CSTNode:
        if isinstance(node, _Line):
            return node.with_changes(body=[cst.Expr(mark), *node.body])
        enclosed = node.with_changes(lpar=[cst.LeftParen(), *node.lpar], rpar=[*node.rpar, cst.RightParen()])
        return cst.BooleanOperation(mark, cst.Or(), enclosed, [cst.LeftParen()], [cst.RightParen()])

    return marked


def _skip_marker(mark: cst.BaseExpression) -> Replacement:
    return lambda choice: choice.with_changes(test=cst.BooleanOperation(choice.test, cst.Or(), mark))


def _in_turn(first: Replacement, second: Replacement) -> Replacement:
    return lambda node: applied(second, applied(first, node))
