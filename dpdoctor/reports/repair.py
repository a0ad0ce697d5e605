"""What `fix` did, on a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from dpdoctor.analysis.devices import full_peak
from dpdoctor.analysis.problems import is_whole
from dpdoctor.record.results import Attempt, Repair
from dpdoctor.reports import tables, terminal, wording
from dpdoctor.reports.text import indented, inert
from dpdoctor.units import format_size

_STYLES = {"proved": "bold green", "unsafe": "bold yellow", "unverified": "bold yellow"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def diff_lines(patch: str) -> list[RenderableType]:
    """For the eye. Control characters are spelled out, so this is not for `git apply`."""
    lines = (line.removesuffix("\r").expandtabs(4) for line in patch.removesuffix("\n").split("\n") if patch)
    return [inert(line, _DIFF_STYLES.get(line[:1], "")) for line in lines]


def render(repair: Repair, width: int) -> Iterator[RenderableType]:
    if not repair.attempts and (repair.before.script.error or not repair.before.highest_peak):
        yield from terminal.render(repair.before, width, with_traceback=True)
    yield from terminal.spaced(_sections(repair, width))


def _sections(repair: Repair, width: int) -> Iterator[terminal.Section]:
    after = repair.after
    if repair.attempts or (after.highest_peak and not after.script.error):
        yield terminal.heading(wording.heading(after), width)
        yield from (_attempt(attempt, width) for attempt in repair.attempts if attempt.outcome != "refused")
        yield _peaks(repair)
        yield from _remaining(repair, width)
        yield terminal.ending(after)
    yield [inert(note) for note in repair.notes]
    yield terminal.answer(conclusion(repair))


def _attempt(attempt: Attempt, width: int) -> terminal.Section:
    title = inert(f"{attempt.outcome}[{attempt.rule}]", _STYLES[attempt.outcome])
    saving = attempt.peak_before_bytes - (attempt.peak_after_bytes or attempt.peak_before_bytes)
    gain = f"frees {format_size(saving)}" if saving > attempt.peak_before_bytes / 100 else ""
    title = terminal.title_line(title, wording.place(attempt.file, attempt.line), gain, width)
    texts = [attempt.summary, attempt.proof, attempt.reason]
    section = [title, *(indented(inert(text)) for text in texts if text)]
    if not attempt.applied:
        section += [indented(Text("It is left out. --unsafe would add:", "bold"))]
        changed = (line for line in (attempt.patch or "").split("\n") if line[:1] in ("+", "-") and line[1:].strip())
        section += [terminal.code_line("    ", line, _DIFF_STYLES[line[0]]) for line in map(str.rstrip, changed)]
    return section


def _peaks(repair: Repair) -> terminal.Section:
    before, after = repair.before, repair.after
    if not repair.patch or not is_whole(after):
        return []
    rows = [
        [
            wording.gpu_label(after, new),
            format_size(full_peak(old)),
            format_size(full_peak(new)),
        ]
        for old, new in zip(before.devices, after.devices, strict=False)
    ]
    headers = ["", "before" if is_whole(before) else "until it failed", "after"]
    return tables.table(f"Peak allocated ({after.memory_basis})", headers, rows, range(1, 3))


def _remaining(repair: Repair, width: int) -> Iterator[terminal.Section]:
    tried = {(attempt.rule, attempt.file, attempt.line): attempt for attempt in repair.attempts if not attempt.applied}
    if repair.patch and repair.after.findings:
        yield [Text("What remains, by the lines of the patched files:", "bold")]
    for finding in repair.after.findings:
        attempt = tried.get((finding.rule, finding.file, finding.line))
        why = ""
        if attempt is None:
            why = "" if repair.interrupted else "fix has no patch for this rule."
        elif attempt.outcome == "refused":
            why = " ".join(filter(None, ["No safe patch.", attempt.reason, attempt.proof]))
        yield terminal.finding_section(repair.after, finding, width, why)


def conclusion(repair: Repair) -> list[str]:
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
    if held:
        lines.append("1 other needs --unsafe." if held == 1 else f"{held} others need --unsafe.")
    if repair.written:
        return [*lines, f"Wrote {', '.join(repair.written)}."]
    return [*lines, "No file was changed. --write applies the diff, and so does `git apply`."]
