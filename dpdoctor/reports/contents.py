"""Chooses the parts of the report for each kind of result."""

from __future__ import annotations

from dpdoctor.record.results import Comparison, Fit, Planning, Repair, Saved
from dpdoctor.record.run import Run
from dpdoctor.reports import comparison, fit, planning, profile, repair, wording
from dpdoctor.reports.view import Heading, Part


def for_terminal(result: Saved, with_traceback: bool = True) -> list[Part]:
    if isinstance(result, Comparison):
        return comparison.for_terminal(result)
    if isinstance(result, Planning):
        return planning.for_terminal(result)
    if isinstance(result, Fit):
        return fit.for_terminal(result)
    return repair.for_terminal(result) if isinstance(result, Repair) else profile.for_terminal(result, with_traceback)


def for_document(result: Saved) -> list[Part]:
    """Return what follows the heading in Markdown and HTML."""
    if isinstance(result, Comparison):
        return comparison.for_document(result)
    if isinstance(result, Planning):
        return planning.for_document(result)
    return fit.for_document(result) if isinstance(result, Fit) else profile.for_document(main_run(result))


def heading(result: Saved) -> Heading | None:
    return planning.heading(result) if isinstance(result, Planning) else profile.heading(main_run(result))


def main_run(result: Saved) -> Run:
    """Return the run that a document's heading describes."""
    if isinstance(result, Comparison):
        return wording.lead(result)
    return result.run if isinstance(result, Fit | Planning) else result.after if isinstance(result, Repair) else result
