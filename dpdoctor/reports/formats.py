"""A result as the text of a file, in each format that can be asked for."""

from __future__ import annotations

from dpdoctor.analysis.problems import not_reached, problem_of
from dpdoctor.record.encoding import to_json
from dpdoctor.record.results import Saved, runs_in


def text_of(result: Saved, name: str) -> str:
    if name == "json":
        for run in runs_in(result).values():
            run.problem, run.not_reached = problem_of(run), not_reached(run)
        return to_json(result)
    from dpdoctor.reports import contents, html, markdown, perfetto, spreadsheet

    if name in ("html", "markdown"):
        return html.page(result) if name == "html" else markdown.markdown(result)
    run = contents.main_run(result)
    return perfetto.trace_events(run) if name == "trace" else spreadsheet.csv_text(run)
