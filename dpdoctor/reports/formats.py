"""A result as the text of a file, in each format that can be asked for."""

from __future__ import annotations

from dpdoctor.analysis.problems import not_reached, problem_of
from dpdoctor.record.encoding import to_json
from dpdoctor.record.results import Comparison, Fit, Repair, runs_in
from dpdoctor.record.run import Run


def text_of(result: Run | Comparison | Fit | Repair, name: str) -> str:
    if name == "json":
        for run in runs_in(result).values():
            run.problem, run.not_reached = problem_of(run), not_reached(run)
        return to_json(result)
    from dpdoctor.reports import html, markdown, perfetto, spreadsheet

    result = result.after if isinstance(result, Repair) else result
    if name in ("html", "markdown"):
        return html.page(result) if name == "html" else markdown.markdown(result)
    if isinstance(result, Comparison):
        run = result.runs.get("dp") or next(iter(result.runs.values()))
    else:
        run = result.run if isinstance(result, Fit) else result
    return perfetto.trace_events(run) if name == "trace" else spreadsheet.csv_text(run)
