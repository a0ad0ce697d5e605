"""The report on a terminal. The verdict comes first, and colour only repeats what the text says."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from dpdoctor.analysis.problems import problem_of
from dpdoctor.record.run import Finding, Run
from dpdoctor.reports import tables, wording
from dpdoctor.reports.caveats import caveats
from dpdoctor.reports.folding import folded
from dpdoctor.reports.guard import guard_lines
from dpdoctor.reports.text import indented, inert

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_MOST_SOURCE_LINES = 6

Section = list[RenderableType]


def render(run: Run, width: int, with_traceback: bool) -> Iterator[RenderableType]:
    """After a live run the script's traceback is on the screen already."""
    return spaced(_sections(run, width, with_traceback))


def spaced(sections: Iterable[Section]) -> Iterator[RenderableType]:
    for section in filter(None, sections):
        yield Text()
        yield from section


def _sections(run: Run, width: int, with_traceback: bool) -> Iterator[Section]:
    shown = traceback(run) if with_traceback else []
    if not run.highest_peak:
        yield ending(run)
        yield shown
        yield _writes(run)
        return
    yield heading(wording.heading(run), width)
    # What broke the script comes before the error that torch made of it.
    causes = wording.causes(run)
    yield from (finding_section(run, finding, width) for finding in causes)
    yield ending(run)
    yield shown
    if not wording.has_figures(run):
        yield _writes(run)
        return
    yield [inert(wording.verdict(run), "bold")]
    yield tables.bars(run, width)
    yield tables.holdings(run, width)
    yield tables.totals(run)
    yield tables.chunks(run)
    yield tables.phases(run)
    yield from (finding_section(run, finding, width) for finding in run.findings if finding not in causes)
    if text := wording.closing(run):
        yield [inert(text, "bold green" if text == wording.NO_FINDINGS else "")]
    yield _writes(run)
    yield [inert(text, "dim") for text in caveats(run)]


def traceback(run: Run) -> Section:
    error = run.script.error
    return [inert(line, "dim") for line in ((error and error.traceback) or "").splitlines()]


def answer(lines: list[str]) -> Section:
    """The first line is the answer, and the rest explain it."""
    return [inert(line, "" if number else "bold") for number, line in enumerate(lines)]


def heading(parts: list[str], width: int) -> Section:
    lines = [Text()]
    for part in map(inert, parts):
        if len(lines[-1]) and len(lines[-1]) + len(part) + 3 > width:
            lines.append(Text())
        lines[-1].append(" · " if len(lines[-1]) else "").append(part)
    lines[0].stylize("bold reverse", 0, len(lines[0].plain.partition(" ")[0]))
    return list(lines)


def _source(run: Run, file: str | None, line: int | None) -> Section:
    numbered = wording.numbered_source(run, file, line, _MOST_SOURCE_LINES)
    return [code_line(f"  {margin}", text, "") for margin, text in numbered]


def code_line(margin: str, line: str, style: str) -> RenderableType:
    """A line that is too long wraps under its own first word."""
    line = line.expandtabs(4)
    words = line.lstrip(" ")
    grid = Table.grid()
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(Text(margin + "\xa0" * min(len(line) - len(words), 24), "dim"), inert(words, style))
    return grid


def ending(run: Run) -> Section:
    """Return why the run gets no verdict. It is empty for a run that does get one."""
    problem = problem_of(run)
    if problem is None:
        return []
    # With no figures there are no caveats, which is where the notes stand otherwise.
    details = dict.fromkeys([*problem.details, *([] if wording.has_figures(run) else run.notes)])
    return [
        inert(problem.headline, "bold red"),
        *_source(run, problem.file, problem.line),
        *(indented(inert(text)) for text in details),
    ]


def title_line(name: Text, place: str, gain: str, width: int) -> Text:
    """The gain stands at the right, on a line of its own if need be."""
    title = name + inert(f"  {place}")
    if not gain:
        return title
    room = width - title.cell_len
    return title.append(gain.rjust(room) if room >= len(gain) + 2 else f"\n{gain.rjust(width)}", "bold")


def finding_section(run: Run, finding: Finding, width: int, why_by_hand: str = "") -> Section:
    title = inert(f"{finding.severity}[{finding.rule}]", _SEVERITY_STYLES[finding.severity])
    title = title_line(title, wording.place(finding.file, finding.line), wording.gain(finding), width)
    code = [
        code_line("    ", line, "dim" if line.lstrip().startswith("#") else "green")
        for whole in finding.fix.split("\n")
        for line in folded(whole, width - 4)
    ]
    fix = [indented(Text("Fix by hand:" if why_by_hand else "Fix:", "bold")), *code] if finding.fix else []
    fix = [indented(inert(why_by_hand)), *fix] if why_by_hand else fix
    return [title, *_source(run, finding.file, finding.line), indented(inert(finding.message)), *fix]


def _writes(run: Run) -> Section:
    return [indented(inert(line)) if is_item else inert(line) for line, is_item in guard_lines(run)]
