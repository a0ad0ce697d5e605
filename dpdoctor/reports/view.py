"""The parts that every report is made of. The terminal, Markdown and HTML each know how to draw them.

All text here is plain text, and any of it may be the user's. Escaping is left to the format.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from dpdoctor.record.run import Run

Style = Literal["plain", "strong", "aside", "good", "note", "warning", "error"]


@dataclass
class Heading:
    """What ran, and on what. The first word says whether the figures are measured or predicted."""

    facts: list[str]


@dataclass
class Sentence:
    text: str
    style: Style = "plain"
    # Stressed words before the text.
    label: str = ""
    label_style: Style = "strong"
    # Above 0, it is an item under the sentence before it.
    depth: int = 0


@dataclass
class Paragraph:
    sentences: list[Sentence]


@dataclass
class Verdict:
    """An answer in one sentence, and the sentences that explain it."""

    text: str
    reasons: Sequence[str] = ()


@dataclass
class Command:
    """A line to copy into a shell, which is never wrapped."""

    lead: str
    line: str


@dataclass
class Failure:
    """Why a run gets no verdict."""

    headline: str
    details: list[str]
    # Numbered lines, each as its margin and its text.
    source: list[tuple[str, str]] = field(default_factory=list)
    traceback: list[str] = field(default_factory=list)
    # Which run it is, where a report has several.
    label: str = ""


@dataclass
class Entry:
    """A finding, or an attempt to patch one."""

    # The severity or the outcome.
    label: str
    style: Style
    rule: str
    location: str
    gain: str
    sentences: list[str]
    basis: str = ""
    source: list[tuple[str, str]] = field(default_factory=list)
    code_title: str = ""
    code: list[str] = field(default_factory=list)
    language: Literal["python", "diff"] = "python"


@dataclass
class Table:
    title: str
    # All empty for a table with no header row.
    headers: list[str]
    # Each has a cell for every header.
    rows: Sequence[Sequence[str]]
    numeric_columns: range = range(0)
    # Its cells are `file:line`, and are never wrapped or cut.
    location_column: int | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Caveats:
    texts: list[str]
    title: str = "What the figures rest on"


@dataclass
class Section:
    """Parts that belong together. Only a page shows the title, and sets untitled ones side by side."""

    title: str
    parts: list[Part]
    collapsed: bool = False


@dataclass
class Chart:
    """A drawing of runs, by their names. A format that has no such drawing shows the table alone."""

    kind: Literal["peaks", "peaks-side-by-side", "memory-over-time", "step", "speed-up"]
    runs: dict[str, Run]
    table: Table | None = None

    @property
    def run(self) -> Run:
        return next(iter(self.runs.values()))


@dataclass
class Point:
    # What the mark shows, such as its row's number.
    mark: str
    name: str
    seconds: float
    bytes: int
    # It leaves the training as it is.
    is_exact: bool


@dataclass
class Scatter:
    """Peaks against step times. A format that has no such drawing shows the table alone."""

    points: list[Point]
    limit_bytes: int
    table: Table


Part = Heading | Paragraph | Verdict | Failure | Entry | Table | Caveats | Section | Chart | Scatter | Command


def paragraph(*texts: str, style: Style = "plain") -> Paragraph | None:
    """Return the texts that are not empty as a paragraph, if there are any."""
    return Paragraph([Sentence(text, style) for text in texts if text]) if any(texts) else None


def present(*parts: Part | None) -> list[Part]:
    """Return the parts that are not None."""
    return [part for part in parts if part is not None]


def flattened(parts: Sequence[Part]) -> list[Part]:
    """Replace each section by its parts. A collapsed one is left out, since only a page can collapse it."""
    found: list[Part] = []
    for part in parts:
        if not isinstance(part, Section):
            found.append(part)
        elif not part.collapsed:
            found += flattened(part.parts)
    return found
