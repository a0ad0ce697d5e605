"""The parts of one run's report."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from dpdoctor.analysis.problems import not_reached, problem_of
from dpdoctor.record.run import Finding, Run
from dpdoctor.reports import collectives, scaling, stages, tables, wording
from dpdoctor.reports.caveats import caveats
from dpdoctor.reports.guard import guard_lines
from dpdoctor.reports.stand_ins import stand_ins_of
from dpdoctor.reports.view import (
    Caveats,
    Chart,
    Entry,
    Failure,
    Heading,
    Paragraph,
    Part,
    Section,
    Sentence,
    Verdict,
    paragraph,
    present,
)
from dpdoctor.reports.way_out import way_out

_UNPROVED_PATCH = "Patch, not yet proved. `dpdoctor fix` proves it, and with --write applies it:"
_SAVINGS_OVERLAP = "Each saving of time is for that fix alone. They can overlap, so do not add them up."
_UNSAFE_PATCH = "Patch, not proved and possibly unsafe. `dpdoctor fix` tests it:"


def for_terminal(run: Run, with_traceback: bool = True, with_gaps: bool = True) -> list[Part]:
    """Return the report with its findings last, above the prompt. After a live run the traceback is there already."""
    # What broke the script comes before the error that torch made of it.
    causes = wording.causes(run)
    opening = present(heading(run), *(entry(run, finding) for finding in causes), failure(run, with_traceback))
    opening += collectives.where_ranks_are(run)
    if not wording.has_figures(run):
        return present(*opening, stand_ins_of([run]), _writes(run), way_out(run))
    return present(
        *opening,
        _verdict(run, with_gaps),
        Chart("peaks", {"": run}, tables.holdings(run)),
        stages.table(run),
        tables.totals(run),
        tables.chunks(run),
        tables.phases(run),
        scaling.speed_up(run),
        _findings(run, [finding for finding in run.findings if finding not in causes]),
        stand_ins_of([run]),
        _writes(run),
        caveats_of([run]),
        way_out(run),
    )


def for_document(run: Run, with_gaps: bool = True) -> list[Part]:
    """Return the report with its findings near the top, for Markdown and HTML. It has no heading."""
    failed, findings = failure(run), _findings(run, run.findings)
    ranks = collectives.where_ranks_are(run)
    if not wording.has_figures(run):
        return present(failed, *ranks, findings if run.findings else None, stand_ins_of([run]), _writes(run))
    peaks, phases = Chart("peaks", {"": run}, tables.holdings(run)), tables.phases(run)
    return present(
        failed,
        *ranks,
        _verdict(run, with_gaps),
        *([findings, peaks] if failed else [peaks, findings]),
        Chart("memory-over-time", {"": run}),
        phases and Chart("step", {"": run}, phases),
        scaling.speed_up(run),
        Section("", present(stages.table(run), tables.totals(run), tables.chunks(run))),
        collectives.issued(run),
        stand_ins_of([run]),
        _writes(run),
        caveats_of([run]),
        way_out(run),
    )


def _verdict(run: Run, with_gaps: bool) -> Verdict:
    """Return the verdict. `with_gaps` adds what the run did not reach, unless another verdict says that."""
    return Verdict(wording.verdict(run), [*stages.beside_verdict(run), *(not_reached(run) if with_gaps else ())])


def heading(run: Run) -> Heading | None:
    return Heading(wording.heading(run)) if run.highest_peak else None


def failure(run: Run, with_traceback: bool = True, label: str = "") -> Failure | None:
    """Return why the run gets no verdict, or None if it gets one."""
    problem, error = problem_of(run), run.script.error
    if problem is None:
        return None
    # With no figures there are no caveats, which is where the notes stand otherwise.
    details = dict.fromkeys([*problem.details, *([] if wording.has_figures(run) else run.notes)])
    traceback = (with_traceback and error and error.traceback) or ""
    source = wording.numbered_source(run, problem.file, problem.line)
    return Failure(problem.headline, list(details), source, traceback.splitlines(), label)


def entry(run: Run, finding: Finding) -> Entry:
    """Return a finding with its codemod's diff, or else with its rule's general fix."""
    patch = finding.patch
    if patch is None:
        return entry_by_hand(run, finding, "")
    if patch.status == "skipped":
        return entry_by_hand(run, finding, f"No patch is shown. {patch.reason} `dpdoctor fix` can try one.")
    if patch.diff is None:
        return entry_by_hand(run, finding, f"No safe patch. {patch.reason}")
    is_unsafe = patch.status == "unsafe"
    doubt = f"The patch may be unsafe. {patch.reason}" if is_unsafe else patch.reason
    return dataclasses.replace(
        entry_by_hand(run, finding, ""),
        sentences=[text for text in (finding.message, patch.summary, doubt) if text],
        code_title=_UNSAFE_PATCH if is_unsafe else _UNPROVED_PATCH,
        code=[line.rstrip() for line in patch.diff.removesuffix("\n").split("\n")],
        language="diff",
    )


def entry_by_hand(run: Run, finding: Finding, why: str) -> Entry:
    """Return a finding with its rule's general fix, and why there is no patch."""
    return Entry(
        label=finding.severity,
        style=finding.severity,
        rule=finding.rule,
        location=wording.place(finding.file, finding.line),
        gain=wording.gain(finding),
        basis=finding.basis,
        source=wording.numbered_source(run, finding.file, finding.line),
        sentences=[finding.message, why] if why else [finding.message],
        code_title="Fix by hand:" if why else "Fix:",
        code=finding.fix.split("\n") if finding.fix else [],
    )


def caveats_of(runs: Iterable[Run]) -> Caveats | None:
    texts = caveats(*runs)
    return Caveats(texts) if texts else None


def _findings(run: Run, findings: list[Finding]) -> Section | None:
    text = wording.closing(run) or ""
    closing = paragraph(text, style="good" if text == wording.NO_FINDINGS else "plain")
    overlap = paragraph(_SAVINGS_OVERLAP) if sum(bool(finding.saves_seconds) for finding in findings) > 1 else None
    parts = present(*(entry(run, finding) for finding in findings), overlap, closing)
    return Section("Findings", parts) if parts else None


def _writes(run: Run) -> Paragraph | None:
    sentences = [Sentence(line, depth=int(is_item)) for line, is_item in guard_lines(run)]
    return Paragraph(sentences) if sentences else None
