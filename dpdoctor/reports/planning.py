"""The parts of `plan`'s report."""

from __future__ import annotations

import shlex

from dpdoctor.analysis.devices import full_peak, room_on
from dpdoctor.analysis.headroom import fullest, is_tight, top_of
from dpdoctor.analysis.problems import is_whole, not_reached
from dpdoctor.analysis.skipping import skipped_through_job
from dpdoctor.record.results import Planning, SetUp
from dpdoctor.record.run import Run
from dpdoctor.reports import profile, wording
from dpdoctor.reports.stand_ins import stand_ins_of
from dpdoctor.reports.view import (
    Chart,
    Command,
    Entry,
    Heading,
    Paragraph,
    Part,
    Point,
    Scatter,
    Section,
    Sentence,
    Table,
    Verdict,
    present,
)
from dpdoctor.units import counted, format_seconds, format_size

_AS_IT_STANDS = "as it stands"


def for_terminal(planning: Planning) -> list[Part]:
    """Return the report with its answer last, above the prompt. The best set-up's diff is printed before it."""
    if not _was_searched(planning):
        report = profile.for_terminal(planning.before, with_traceback=not planning.before.ran_out_of_memory)
        return [*_own_report(report), _answer(planning)]
    return present(
        heading(planning),
        _table(planning),
        *(_summary(number, plan) for number, plan in enumerate(planning.plans, 1)),
        *_background(planning),
        _answer(planning),
        _next_step(planning),
    )


def for_document(planning: Planning) -> list[Part]:
    if not _was_searched(planning):
        return [*_own_report(profile.for_document(planning.before)), _answer(planning)]
    entries = present(*(_entry(number, plan) for number, plan in enumerate(planning.plans, 1)))
    return present(
        _answer(planning),
        _next_step(planning),
        _scatter(planning),
        Section("Set-ups", entries) if entries else None,
        Chart("peaks", {"": planning.run}),
        Chart("memory-over-time", {"": planning.run}),
        *_background(planning),
    )


def heading(planning: Planning) -> Heading | None:
    """Return the GPUs and the script. The steps and the chunks differ from one set-up to the next."""
    return Heading(wording.heading(planning.before)[:2]) if planning.before.highest_peak else None


def _own_report(parts: list[Part]) -> list[Part]:
    """Return the script's report without its advice to run `plan`."""
    return [part for part in parts if not isinstance(part, Command)]


def _was_searched(planning: Planning) -> bool:
    return bool(planning.plans or planning.rejected or planning.shortfall)


def _background(planning: Planning) -> list[Part | None]:
    rejected = [Sentence(found.reason, label=f"{found.title}:", depth=1) for found in planning.rejected]
    return [
        Paragraph([Sentence("Not offered", "strong"), *rejected]) if rejected else None,
        stand_ins_of([planning.run]),
        profile.caveats_of([planning.run]),
    ]


def _peak(run: Run) -> str:
    device = fullest(run)
    return wording.size_range(device.peak_range_bytes) if device.peak_range_bytes else format_size(full_peak(device))


def _step(seconds: float | None) -> str:
    return format_seconds(seconds) if seconds else "-"


def _table(planning: Planning) -> Table:
    before = planning.before
    rows = [
        [str(number), plan.title, _peak(plan.run), _step(plan.step_seconds), "changes" if plan.effects else "the same"]
        for number, plan in enumerate(planning.plans, 1)
    ]
    if all(plan.changes for plan in planning.plans):
        outcome = "out of memory" if before.met_out_of_memory else "the same"
        rows.append(["", _AS_IT_STANDS, _peak(before), _step(planning.before_step_seconds), outcome])
    title = f"Set-ups for {format_size(room_on(fullest(before)))} a GPU (peaks predicted, times estimated)"
    return Table(title, ["", "", "peak", "step", "training"], rows, range(2, 4))


def _scatter(planning: Planning) -> Part:
    points = [
        Point(str(number), plan.title, plan.step_seconds, top_of(fullest(plan.run)), not plan.effects)
        for number, plan in enumerate(planning.plans, 1)
        if plan.step_seconds
    ]
    device = fullest(planning.before)
    if planning.before_step_seconds and all(plan.changes for plan in planning.plans):
        points.append(Point("", _AS_IT_STANDS, planning.before_step_seconds, top_of(device), True))
    return Scatter(points, room_on(device), _table(planning))


def _remarks(plan: SetUp) -> list[str]:
    tight = ["It leaves so little memory free that a real GPU may still run out."] * is_tight(plan.run)
    return [*plan.effects, *plan.proofs, *tight]


def _summary(number: int, plan: SetUp) -> Paragraph:
    title = Sentence(plan.title, "strong", f"{number}.", "good" if number == 1 else "strong")
    command = Sentence(f"$ {shlex.join(plan.command)}", "aside", depth=1)
    return Paragraph([title, command, *(Sentence(text, depth=1) for text in _remarks(plan))])


def _entry(number: int, plan: SetUp) -> Entry:
    return Entry(
        label=f"set-up {number}",
        style="good" if number == 1 else "note",
        rule=plan.title,
        location="",
        gain=f"{_peak(plan.run)}, {_step(plan.step_seconds)} a step",
        basis="estimated",
        sentences=_remarks(plan),
        source=[("$ ", shlex.join(plan.command))],
        code_title="Patch:",
        code=[line.rstrip() for line in plan.patch.splitlines()],
        language="diff",
    )


def _answer(planning: Planning) -> Verdict:
    stopped = "Interrupted. " * planning.interrupted
    if not planning.plans:
        if planning.interrupted or not _was_searched(planning):
            why = "" if stopped else "There is no plan, since the script's own run shows no whole training step."
            return Verdict(stopped.strip() or why, [*planning.notes, "No file was changed."])
        return Verdict("No set-up that dpdoctor can write fits.", [*planning.shortfall, *planning.notes])
    best, before = planning.plans[0], planning.before
    figures = f"{_peak(best.run)} of {format_size(room_on(fullest(best.run)))}"
    if not best.changes:
        return Verdict(
            f"{stopped}The script is best as it stands, at {figures}.", [*not_reached(best.run), *planning.notes]
        )
    need = "takes" if is_whole(before) else "needs" if fullest(before).needed_bytes else "ran out at"
    how_far = "to its end" if best.run.script.ending == "finished" else f"for {counted(best.run.steps, 'step')}"
    how_far = "skipping through the whole job" if skipped_through_job(best.run) else how_far
    reasons = [
        f"As it stands, the script {need} {_peak(before)}.",
        f"Each set-up ran in the simulator under the limit, {how_far}, with no new error finding.",
        *not_reached(best.run),
        *planning.notes,
    ]
    return Verdict(f"{stopped}The best is {best.title}, at {figures}.", reasons)


def _next_step(planning: Planning) -> Command | None:
    if not planning.plans or not (best := planning.plans[0]).changes:
        return None
    lead = "No file was changed. --write applies set-up 1, which then runs with:"
    if planning.written:
        lead = f"Wrote {', '.join(planning.written)}. Run it with:"
    return Command(lead if best.patch else "No file needs to change. Run it with:", shlex.join(best.command))
