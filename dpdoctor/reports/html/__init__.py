"""One page that holds everything it needs, and so works offline."""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Iterable, Iterator
from importlib import resources

from dpdoctor.record.results import STRATEGIES, Comparison, Fit
from dpdoctor.record.run import Finding, Run
from dpdoctor.reports import plain, tables, wording
from dpdoctor.reports.caveats import caveats
from dpdoctor.reports.fit import answer_of
from dpdoctor.reports.html import history, lanes, peak
from dpdoctor.reports.html.markup import Content, Markup, code, grid_sections, joined, section, tag


def page(result: Run | Comparison | Fit) -> str:
    if isinstance(result, Comparison):
        run, body = wording.lead(result), _comparison(result)
    elif isinstance(result, Fit):
        run, body = result.run, _fit(result)
    else:
        run, body = result, _run(result)
    style, script = (resources.files(__name__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Should any text ever get past the escaping, the browser still runs and fetches nothing for it.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    title = tag("title", " ".join(["dpdoctor:", *run.script.argv[:1], f"({run.memory_basis})"]))
    main = tag("main", _masthead(run), body, tag("footer", f"Made by dpdoctor {run.setup.dpdoctor}."))
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"{title}\n<style>{style}</style>\n</head>\n<body>\n{main}\n<script>{script}</script>\n</body>\n</html>\n"
    )


def fragment(run: Run) -> str:
    """For a notebook. The frame keeps the page's styles and script apart from the notebook's."""
    return (
        '<iframe sandbox="allow-scripts" title="dpdoctor report" style="width:100%;height:760px;border:0" '
        f'srcdoc="{html.escape(page(run))}"></iframe>'
    )


def _masthead(run: Run) -> Markup:
    name = tag("b.name", "dpdoctor")
    if not run.highest_peak:
        return tag("header", name, tag("code", " ".join(run.script.argv)))
    basis, command, *rest = wording.heading(run)
    facts = (tag("span", part) for part in rest)
    return tag("header", name, tag(f"span.basis.{run.memory_basis}", basis), tag("code", command), facts)


def _run(run: Run, level: str = "h1", buckets: int = history.BUCKETS) -> Iterator[Content]:
    """`level` is that of the first heading, which is the verdict unless the run gets none."""
    failure = _failure(run, level)
    yield failure
    if not wording.has_figures(run):
        yield _findings(run) if run.findings else None
        return
    yield tag("p.verdict" if failure else f"{level}.verdict", wording.verdict(run))
    yield _findings(run) if failure and (run.findings or wording.closing(run)) else None
    yield section(
        f"What each GPU holds at its peak ({run.memory_basis})",
        peak.bars(run, run.highest_peak),
        peak.legend(peak.groups_at_peak(run)),
        peak.holdings(run),
    )
    yield None if failure else _findings(run)
    yield history.memory_over_time(run, buckets)
    yield lanes.steady_step(run)
    yield grid_sections(plain.grids([*tables.totals(run), *tables.chunks(run)]))
    yield _caveats([run])


def _failure(run: Run, level: str, prefix: str = "") -> Markup | None:
    failure = plain.failure(run)
    if failure is None:
        return None
    traceback = run.script.error.traceback if run.script.error else None
    return tag(
        "div.card.error",
        tag(f"{level}.verdict", prefix + failure.headline),
        code(failure.source),
        (tag("p", detail) for detail in failure.details),
        traceback and tag("details", tag("summary", "Traceback"), code(traceback.splitlines())),
    )


def _findings(run: Run) -> Markup:
    closing = wording.closing(run)
    return section("Findings", (_finding(run, finding) for finding in run.findings), closing and tag("p", closing))


def _finding(run: Run, finding: Finding) -> Markup:
    gain = wording.gain(finding)
    title = tag(
        "h3",
        tag("span.severity", finding.severity),
        tag("span", finding.rule),
        tag("code", wording.place(finding.file, finding.line)),
        tag("span.gain", gain, " ", tag("small", f"({finding.basis})")) if gain else None,
    )
    return tag(
        f"article.card.{finding.severity}",
        title,
        code(plain.source(run, finding.file, finding.line)),
        tag("p", finding.message),
        [tag("h4", "Fix"), code(finding.fix.split("\n"), "fix")] if finding.fix else None,
    )


def _caveats(runs: Iterable[Run]) -> Markup | None:
    said = caveats(*runs)
    return section("What the figures rest on", tag("ul.aside", (tag("li", text) for text in said))) if said else None


def _comparison(comparison: Comparison) -> Iterator[Content]:
    runs = comparison.runs
    failures = (_failure(run, "p", f"With {STRATEGIES[name]}: ") for name, run in runs.items())
    if comparison.refusal:
        yield tag("div.card.error", tag("h1.verdict", "These runs cannot be compared."), tag("p", comparison.refusal))
        yield failures
        return
    if comparison.verdict is None:
        yield _run(wording.lead(comparison))
        return
    yield tag("h1.verdict", comparison.verdict)
    yield failures
    scale = max(run.highest_peak for run in runs.values())
    arms = (tag("div", tag("h3", STRATEGIES[name]), peak.bars(runs[name], scale)) for name in comparison.arms)
    yield section(
        f"Peaks on one scale ({wording.lead(comparison).memory_basis})",
        tag("div.arms", arms),
        peak.legend(place for run in runs.values() for place in peak.groups_at_peak(run)),
    )
    yield grid_sections(plain.comparison_grids(comparison))
    yield _caveats(runs.values())
    reports = (
        tag("details.arm", tag("summary", STRATEGIES[name]), _run(run, "p", history.BUCKETS // len(runs)))
        for name, run in runs.items()
    )
    yield section("Each run in full", reports)


def _fit(fit: Fit) -> Iterator[Content]:
    answer, *reasons = answer_of(fit)
    trials = grid_sections(plain.fit_grids(fit))
    if fit.batch is None:
        yield joined(_run(fit.run), tag("p.verdict", answer), trials)
    else:
        yield joined(tag("h1.verdict", answer), (tag("p", reason) for reason in reasons), trials, _run(fit.run, "p"))
