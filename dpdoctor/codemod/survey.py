"""Marks the expressions around a run's lines, so that another run can say what their values are."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import libcst as cst

from dpdoctor.codemod.project import Files
from dpdoctor.codemod.syntax.editing import Replacement, replaced
from dpdoctor.codemod.syntax.source import Source, last_name
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import SURVEYOR, Answers, Sight
from dpdoctor.record.run import Run
from dpdoctor.record.writes import is_inside

_WORTH_A_LOOK = (
    cst.Name | cst.Attribute | cst.Subscript | cst.Call | cst.BinaryOperation | cst.UnaryOperation | cst.Comparison
    | cst.DictComp | cst.ListComp | cst.IfExp
)  # fmt: skip
# A call in these would be wrong, or change what is printed.
_LEFT_ALONE = (
    cst.FunctionDef | cst.ClassDef | cst.Lambda | cst.Import | cst.ImportFrom | cst.Global | cst.Nonlocal
    | cst.FormattedString | cst.Annotation | cst.MatchPattern | cst.AsName | cst.TypeAlias
)  # fmt: skip


class Survey:
    def __init__(self, run: Run, files: Files) -> None:
        """It covers the functions that lead to a module's call or hold a finding, and those that load something."""
        self._numbers: dict[cst.CSTNode, int] = {}
        self._sights: dict[int, Sight] = {}
        self._files = files
        self._names = list(dict.fromkeys(excerpt.file for excerpt in run.excerpts))
        self.texts: dict[str, str] = {}
        for source, wanted in _lines_of_interest(run, files).items():
            calls = [call for line in wanted for call in source.calls_at(line)]
            calls += [call for call in source.calls if last_name(call).startswith("load")]
            bodies = dict.fromkeys(source.body_of(call) for call in sorted(calls, key=source.start))
            variables = set(source.variables)
            nodes = [node for body in bodies for node in _expressions(source, variables, body)]
            changes = {node: self._mark(node) for node in nodes}
            self.texts[source.path] = replaced(source.module, changes).code

    def _mark(self, node: cst.CSTNode) -> Replacement:
        number = self._numbers[node] = len(self._numbers)
        return lambda inner: cst.Call(
            cst.Name(SURVEYOR),
            [cst.Arg(cst.Integer(str(number))), cst.Arg(inner)],
            [cst.LeftParen()],
            [cst.RightParen()],
        )

    def take(self, answers: Sequence[Answers]) -> None:
        """Where ranks differ, the first counts."""
        # Not a library that is installed from its source tree.
        folders = {os.path.abspath(folder) for folder in (".", *map(os.path.dirname, self._names))}
        for found in reversed(answers):
            self._sights |= found.sights
            self._names += (os.path.relpath(path) for path in found.files if is_inside(path, folders))

    @cached_property
    def sources(self) -> list[Source]:
        """Every file of the user's that the run imported."""
        return self._files.sources(self._names)

    def __call__(self, node: cst.CSTNode) -> Sight | None:
        """None if it never ran."""
        return self._sights.get(self._numbers.get(node, -1))


def _lines_of_interest(run: Run, files: Files) -> dict[Source, set[int]]:
    sites = {site for trace in run.processes for call in trace.all_calls for site in call.stack}
    sites |= {Site(found.file, found.line) for found in run.findings if found.file and found.line}
    lines: dict[Source, set[int]] = defaultdict(set)
    for file, line in sorted(sites):
        for source in files.sources([file]):
            lines[source].add(line)
    return lines


def _expressions(source: Source, variables: set[cst.Name], body: cst.CSTNode) -> Iterator[cst.CSTNode]:
    pending: list[cst.CSTNode] = [body.body] if isinstance(body, cst.FunctionDef | cst.Lambda) else list(body.children)
    while pending:
        node = pending.pop()
        if isinstance(node, _LEFT_ALONE):
            continue
        pending += node.children
        is_label = isinstance(node, cst.Name) and node not in variables
        if isinstance(node, _WORTH_A_LOOK) and not (is_label or source.is_stored(node) or source.is_deleted(node)):
            yield node
