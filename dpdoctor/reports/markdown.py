"""A report for a pull request or a forum post."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from dpdoctor.record.results import STRATEGIES, Comparison, Fit
from dpdoctor.record.run import Finding, Run
from dpdoctor.reports import plain, tables, wording
from dpdoctor.reports.caveats import caveats
from dpdoctor.reports.fit import answer_of
from dpdoctor.reports.text import visible

_BAR_WIDTH = 72
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=:]|(?<=^\d)[.)](?= |$)|(?<=^\d\d)[.)](?= |$)")
# GitHub finds mentions, issue numbers, links and emoji after it has read the escapes, so only a break stops them.
_LIVE = re.compile(r"@|#(?=\d)|:(?=//|[a-z][\w+-]*:)|\bwww(?=\.)|\bGH(?=-\d)|^\d{3,}(?=[.)](?: |$))", re.IGNORECASE)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def escape(text: str) -> str:
    """One line of the user's text, for a paragraph or a table cell."""
    broken = _LIVE.sub("\\g<0>\u200b", visible(text).strip())
    return _MARKUP.sub(r"\\\g<0>", broken).translate(_ENTITIES)


def markdown(result: Run | Comparison | Fit) -> str:
    if isinstance(result, Comparison):
        blocks = _comparison(result)
    elif isinstance(result, Fit):
        blocks = _fit(result)
    else:
        blocks = _run(result)
    return "\n\n".join(filter(None, ["## dpdoctor report", *blocks])) + "\n"


def _bold(text: str) -> str:
    return f"**{escape(text)}**"


def _code(lines: Sequence[str], language: str = "text") -> str:
    text = "\n".join(map(visible, lines))
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}" if text else ""


def _grids(grids: Iterable[plain.Grid]) -> Iterator[str]:
    for grid in grids:
        yield f"### {escape(grid.title)}"
        headers, *rows = ([*map(escape, row)] for row in (grid.headers, *grid.rows))
        rule = ["--:" if numeric else ":--" for numeric in grid.numeric]
        yield "\n".join(f"| {' | '.join(row)} |" for row in (headers, rule, *rows))
        yield from map(escape, grid.notes)


def _heading(run: Run) -> str:
    return escape(" · ".join(wording.heading(run))) if run.highest_peak else ""


def _failure(run: Run, prefix: str = "") -> Iterator[str]:
    if failure := plain.failure(run):
        yield _bold(prefix + failure.headline)
        yield _code(failure.source)
        yield from map(escape, failure.details)


def _finding(run: Run, finding: Finding) -> Iterator[str]:
    yield f"### {finding.severity}: {escape(finding.rule)}"
    facts = [wording.place(finding.file, finding.line), wording.gain(finding), finding.basis]
    yield escape(" · ".join(filter(None, facts)))
    yield _code(plain.source(run, finding.file, finding.line))
    yield escape(finding.message)
    if finding.fix:
        yield "Fix:"
        yield _code(finding.fix.split("\n"), "python")


def _caveats(runs: Iterable[Run]) -> Iterator[str]:
    if said := caveats(*runs):
        yield "### What the figures rest on"
        yield "\n".join(f"- {escape(text)}" for text in said)


def _run(run: Run) -> Iterator[str]:
    yield _heading(run)
    yield from _failure(run)
    if wording.has_figures(run):
        yield _bold(wording.verdict(run))
        yield _code(plain.lines(tables.bars(run, _BAR_WIDTH)))
        yield from _grids(plain.grids(tables.holdings(run, plain.WIDTH)))
    for finding in run.findings:
        yield from _finding(run, finding)
    if wording.has_figures(run):
        yield escape(wording.closing(run) or "")
        yield from _grids(plain.grids([*tables.totals(run), *tables.chunks(run), *tables.phases(run)]))
        yield from _caveats([run])


def _comparison(comparison: Comparison) -> Iterator[str]:
    if comparison.refusal:
        yield _bold("These runs cannot be compared.")
        yield escape(comparison.refusal)
        yield from _failed_arms(comparison)
    elif comparison.verdict is None:
        yield from _run(wording.lead(comparison))
    else:
        yield _heading(wording.lead(comparison))
        yield _bold(comparison.verdict)
        yield from _failed_arms(comparison)
        yield from _grids(plain.comparison_grids(comparison))
        yield from _caveats(comparison.runs.values())


def _failed_arms(comparison: Comparison) -> Iterator[str]:
    for name, run in comparison.runs.items():
        yield from _failure(run, f"With {STRATEGIES[name]}: ")
        for finding in wording.causes(run):
            yield from _finding(run, finding)


def _fit(fit: Fit) -> Iterator[str]:
    yield from _run(fit.run)
    yield from _grids(plain.fit_grids(fit))
    answer, *reasons = answer_of(fit)
    yield _bold(answer)
    yield from map(escape, reasons)
