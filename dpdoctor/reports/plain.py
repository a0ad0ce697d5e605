"""The terminal report's tables and sentences without their styles, so that every format says the same."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from dpdoctor.record.results import Comparison, Fit
from dpdoctor.record.run import Run
from dpdoctor.reports import comparison as comparison_report
from dpdoctor.reports import fit as fit_report
from dpdoctor.reports import terminal, wording
from dpdoctor.reports.text import visible

# Wide enough that no table shortens a path.
WIDTH = 400
_MOST_SOURCE_LINES = 12


@dataclass
class Grid:
    title: str
    headers: list[str]
    numeric: list[bool]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)


@dataclass
class Failure:
    headline: str
    source: list[str]
    details: list[str]


def _bare(part: RenderableType) -> RenderableType:
    return part.renderable if isinstance(part, Padding) else part


def lines(parts: Iterable[RenderableType]) -> list[str]:
    return [part.plain for part in map(_bare, parts) if isinstance(part, Text)]


def grids(parts: Iterable[RenderableType]) -> list[Grid]:
    """The tables that `tables.table` made, each with the indented lines right below it."""
    found: list[Grid] = []
    title, below_table = "", False
    for part in parts:
        inner = _bare(part)
        if isinstance(part, Text):
            title, below_table = part.plain, False
        elif isinstance(part, Padding) and isinstance(inner, Table):
            headers = [str(column.header) for column in inner.columns]
            numeric = [column.justify == "right" for column in inner.columns]
            found.append(Grid(title, [*map(visible, headers)], numeric, _rows(inner)))
            below_table = True
        elif below_table and isinstance(inner, Text):
            found[-1].notes.append(inner.plain)
    return found


def _rows(table: Table) -> list[list[str]]:
    return [[*map(str, row)] for row in zip(*(column.cells for column in table.columns), strict=True)]


def failure(run: Run) -> Failure | None:
    parts = terminal.ending(run)
    if not parts:
        return None
    headline, *details = lines(parts)
    code = ["".join(row) for part in parts if isinstance(part, Table) for row in _rows(part)]
    return Failure(headline, [line.replace("\xa0", " ").removeprefix("  ") for line in code], details)


def source(run: Run, file: str | None, line: int | None) -> list[str]:
    return [margin + text for margin, text in wording.numbered_source(run, file, line, _MOST_SOURCE_LINES)]


def comparison_grids(comparison: Comparison) -> list[Grid]:
    """The arms side by side, and the steps of the port."""
    return grids(comparison_report.render(comparison, WIDTH)) if comparison.verdict else []


def fit_grids(fit: Fit) -> list[Grid]:
    return grids(fit_report.trials(fit))
