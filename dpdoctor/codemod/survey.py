"""Marks the expressions around a run's lines, so that another run can say what their values are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import libcst as cst

from dpdoctor.codemod.project import Files
from dpdoctor.codemod.syntax.editing import Replacement, replaced
from dpdoctor.codemod.syntax.source import Source, last_name
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import SURVEYOR, Answers, ModuleCall, ValueInfo
from dpdoctor.record.run import Run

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
        """Mark the functions that lead to a module's call or hold a finding, and those that load something."""
        self._numbers: dict[cst.CSTNode, int] = {}
        self.module_calls: list[list[ModuleCall]] = []
        self._value_infos: dict[int, ValueInfo] = {}
        self._lines = _lines_of_interest(run, files)
        self.marks: dict[cst.CSTNode, Replacement] = {}
        for source, wanted in self._lines.items():
            calls = [call for line in wanted for call in source.calls_at(line)]
            calls += [call for call in source.calls if last_name(call).startswith("load")]
            bodies = dict.fromkeys(source.body_of(call) for call in sorted(calls, key=source.start))
            variables = set(source.variables)
            nodes = [node for body in bodies for node in _expressions(source, variables, body)]
            self.marks |= {node: self._mark(node) for node in nodes}

    @property
    def texts(self) -> dict[str, str]:
        """Return the marked files, by real path."""
        return {source.path: replaced(source.module, self.marks).code for source in self._lines}

    def _mark(self, node: cst.CSTNode) -> Replacement:
        number = self._numbers[node] = len(self._numbers)
        return lambda inner: cst.Call(
            cst.Name(SURVEYOR),
            [cst.Arg(cst.Integer(str(number))), cst.Arg(inner)],
            [cst.LeftParen()],
            [cst.RightParen()],
        )

    def take(self, answers: Sequence[Answers]) -> None:
        """Keep what the marked run saw. Where ranks differ, the first counts."""
        for found in reversed(answers):
            self.module_calls = list(found.module_calls.values()) or self.module_calls
            self._value_infos |= found.value_infos

    def __call__(self, node: cst.CSTNode) -> ValueInfo | None:
        """Return what the expression's value was, or None if it never ran."""
        return self._value_infos.get(self._numbers.get(node, -1))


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
