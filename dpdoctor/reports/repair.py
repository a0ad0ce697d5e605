"""The parts of `fix`'s report."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from dpdoctor.analysis.devices import full_peak
from dpdoctor.analysis.problems import is_whole
from dpdoctor.record.results import PORT, Attempt, Repair
from dpdoctor.reports import profile, wording
from dpdoctor.reports.stand_ins import stand_ins_of
from dpdoctor.reports.view import Entry, Heading, Part, Table, Verdict, paragraph, present
from dpdoctor.units import format_seconds, format_size


def for_terminal(repair: Repair) -> list[Part]:
    before, after = repair.before, repair.after
    parts = []
    if not repair.attempts and (before.script.error or not before.highest_peak):
        parts += profile.for_terminal(before)
    if repair.attempts or (after.highest_peak and not after.script.error):
        parts += present(
            Heading(wording.heading(after)),
            *(_attempt(attempt) for attempt in repair.attempts if attempt.outcome != "refused"),
            _peaks(repair),
            *_remaining(repair),
            profile.failure(after, with_traceback=False),
            stand_ins_of([after]),
        )
    answer, *reasons = conclusion(repair)
    return present(*parts, paragraph(*repair.notes), Verdict(answer, reasons))


def _attempt(attempt: Attempt) -> Entry:
    saving = attempt.peak_before_bytes - (attempt.peak_after_bytes or attempt.peak_before_bytes)
    patch = [] if attempt.applied else (attempt.patch or "").split("\n")
    gain = f"frees {format_size(saving)}" if saving > attempt.peak_before_bytes / 100 else ""
    if attempt.saves_seconds:
        gain = f"saves about {format_seconds(attempt.saves_seconds)} a step"
    return Entry(
        label=attempt.outcome,
        style="good" if attempt.outcome == "proved" else "warning",
        rule=attempt.rule,
        location=wording.place(attempt.file, attempt.line),
        gain=gain,
        sentences=[text for text in (attempt.summary, attempt.proof, attempt.reason) if text],
        code_title="It is left out. --unsafe would add:",
        code=[line.rstrip() for line in patch if line[:1] in ("+", "-") and line[1:].strip()],
        language="diff",
    )


def _peaks(repair: Repair) -> Table | None:
    before, after = repair.before, repair.after
    if not repair.patch or not is_whole(after):
        return None
    rows = [
        [
            wording.gpu_label(after, new),
            format_size(full_peak(old)),
            format_size(full_peak(new)),
        ]
        for old, new in zip(before.devices, after.devices, strict=False)
    ]
    headers = ["", "before" if is_whole(before) else "until it failed", "after"]
    return Table(f"Peak allocated ({after.memory_basis})", headers, rows, range(1, 3))


def _remaining(repair: Repair) -> Iterator[Part | None]:
    if any(attempt.rule == PORT and not attempt.applied for attempt in repair.attempts):
        return
    tried = {(attempt.rule, attempt.file, attempt.line): attempt for attempt in repair.attempts if not attempt.applied}
    if repair.patch and repair.after.findings:
        yield paragraph("What remains, by the lines of the patched files:", style="strong")
    for finding in repair.after.findings:
        attempt = tried.get((finding.rule, finding.file, finding.line))
        why = ""
        if attempt is None:
            is_port = any(found.rule == PORT for found in repair.attempts)
            why = "" if repair.interrupted or is_port else "fix has no patch for this rule."
        elif attempt.outcome == "refused":
            why = " ".join(filter(None, ["No safe patch.", attempt.reason, attempt.proof]))
        yield profile.entry_by_hand(repair.after, finding, why)


def _conclusion_of_port(repair: Repair, attempt: Attempt) -> list[str]:
    if not attempt.applied:
        answer = "There is no safe port." if attempt.outcome == "refused" else "The port needs --unsafe."
        reasons = [attempt.reason] if attempt.outcome == "refused" and attempt.reason else []
        return ["Interrupted." if repair.interrupted else answer, *reasons, "No file was changed."]
    old, new = (format_size(max(map(full_peak, run.devices))) for run in (repair.before, repair.after))
    if not is_whole(repair.after):
        answer = "Under DDP the script does not train to the end of its run. `dpdoctor plan` looks for what fits."
    elif not is_whole(repair.before):
        answer = f"Under DDP the script runs, and peaks at {new}."
    else:
        answer = f"Under DDP the highest peak is {new}, against {old}."
    files = "No file was changed. --write applies the diff, and so does `git apply`."
    if repair.written or not repair.patch:
        files = f"Wrote {', '.join(repair.written)}." if repair.written else "No file needs a change."
    return [answer, files, f"Start it with: {shlex.join(repair.command)}"]


def conclusion(repair: Repair) -> list[str]:
    if repair.attempts and repair.attempts[0].rule == PORT:
        return _conclusion_of_port(repair, repair.attempts[0])
    patches = sum(attempt.applied for attempt in repair.attempts)
    held = len([attempt for attempt in repair.attempts if attempt.outcome != "refused"]) - patches
    lines = ["Interrupted."] if repair.interrupted else []
    if not patches:
        nothing = "There is no safe patch." if repair.attempts else "There is nothing to patch."
        if not is_whole(repair.after):
            nothing = "Nothing was patched, and this run cannot show whether anything should be."
        return [*(lines or [nothing]), "No file was changed."]
    count = f"{patches} patch{'' if patches == 1 else 'es'}"
    old = max(map(full_peak, repair.before.devices))
    new = max(map(full_peak, repair.after.devices))
    if not is_whole(repair.after):
        lines.append(f"With {count} the script still does not train to the end of its run, so its peak is not known.")
    elif not is_whole(repair.before):
        lines.append(f"With {count} the script runs, and peaks at {format_size(new)}.")
    elif old == new:
        lines.append(f"With {count} the highest peak stays at {format_size(new)}.")
    else:
        lines.append(f"With {count} the highest peak goes from {format_size(old)} to {format_size(new)}.")
    is_timed = repair.before.phases and repair.after.phases and not repair.after.shares_one_gpu
    if is_timed and any(attempt.applied and attempt.saves_seconds for attempt in repair.attempts):
        runs = repair.before, repair.after
        slow, fast = (format_seconds(run.busy_seconds) for run in runs)
        proviso = ", leaving out the wait for data" * any(run.busy_seconds < run.step_seconds for run in runs)
        basis = "measured" if repair.after.backend == "cuda" else "estimated"
        lines.append(f"The {basis} step goes from {slow} to {fast}{proviso}.")
    if held:
        lines.append("1 other needs --unsafe." if held == 1 else f"{held} others need --unsafe.")
    if repair.written:
        return [*lines, f"Wrote {', '.join(repair.written)}."]
    # Git knows no cells.
    git = "" if repair.before.notebook else ", and so does `git apply`"
    return [*lines, f"No file was changed. --write applies the diff{git}."]
