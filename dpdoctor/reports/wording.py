"""The sentences of a report, whatever it is rendered as."""

from __future__ import annotations

import math
import shlex
from collections import Counter
from collections.abc import Sequence

from dpdoctor.analysis.absent_ranks import worlds_of
from dpdoctor.analysis.batch import as_sum
from dpdoctor.analysis.devices import full_peak, highest
from dpdoctor.analysis.devices import gpu_label as gpu_label
from dpdoctor.analysis.endings import summary_of as summary_of
from dpdoctor.analysis.imbalance import BALANCED, imbalance_of
from dpdoctor.analysis.problems import is_whole
from dpdoctor.analysis.stages import TITLES
from dpdoctor.record.basics import Site
from dpdoctor.record.results import Comparison
from dpdoctor.record.run import Device, Finding, Run
from dpdoctor.strategies.registry import SOURCE, STRATEGIES
from dpdoctor.units import GIB, counted, format_seconds, format_size

NO_FINDINGS = "No findings."
_MAX_SOURCE_LINES = 12
_ABOUT_AS_FAST = 1.15
_MUCH_FASTER = 1.5
# Beside news of speed, the headline gives a saving of memory only if the peak is this share of the GPU's memory.
_NOTABLE_PEAK = 0.1
_NOTABLE_SAVING = 0.2


def place(file: str | None, line: int | None) -> str:
    return "" if file is None else f"{file}:{line}"


def place_of(site: Site | None) -> str:
    return "" if site is None else place(*site)


def numbered_source(run: Run, file: str | None, line: int | None) -> list[tuple[str, str]]:
    """Return the first lines of the statement at this place, each after its margin."""
    excerpt = run.excerpt(Site(file, line)) if file and line else None
    if excerpt is None:
        return []
    numbered = list(enumerate(excerpt.text.split("\n"), excerpt.first_line))[:_MAX_SOURCE_LINES]
    digits = len(str(numbered[-1][0]))
    return [(f"{number:>{digits}} │ ", text.expandtabs(4)) for number, text in numbered]


def factor_range(factors: Sequence[float]) -> str:
    low, high = (f"{factor:.{2 if factor < 0.2 else 1}f}" for factor in (min(factors), max(factors)))
    return f"{low}×" if low == high else f"{low} to {high}×"


def seconds_range(ends: Sequence[float]) -> str:
    """Return a phrase such as "12.0 to 15.5 ms"."""
    low, high = map(format_seconds, ends)
    number, unit = low.split()
    return f"{number if unit == high.split()[1] else low} to {high}"


def late_stage(device: Device) -> str:
    """Return a phrase such as " in validation", or nothing for a peak that comes in training or before it."""
    return f" in {TITLES[device.peak_stage]}" if device.peak_stage in ("validation", "saving") else ""


def peak_moment(device: Device) -> str:
    if stage := late_stage(device):
        return f",{stage}"
    phase = "" if device.peak_phase == "other" else f"the {device.peak_phase} phase of "
    return f", in {phase}step {device.peak_step}" if device.peak_step else ""


def lead(comparison: Comparison) -> Run:
    """Return the run that stands for a comparison."""
    return comparison.runs.get(SOURCE.name) or max(comparison.runs.values(), key=lambda run: len(run.devices))


def causes(run: Run) -> list[Finding]:
    """Return the findings that may explain the script's error, or its hang."""
    has_failed = run.script.error or run.script.ending == "hung"
    return [finding for finding in run.findings if finding.severity == "error"] if has_failed else []


def has_figures(run: Run) -> bool:
    """Tell whether to show figures. Those of a first step that crashed would only distract from the error."""
    return bool(run.highest_peak) and not (causes(run) and not run.ran_out_of_memory and not run.steps)


def heading(run: Run) -> list[str]:
    models = Counter(device.name.removeprefix("NVIDIA ") for device in run.devices)
    hardware = " + ".join(f"{count} × {name}" for name, count in models.items())
    if run.shares_one_gpu:
        hardware = f"one {next(iter(models))} shown as {len(run.devices)}"
    basis = "MEASURED on" if run.backend == "cuda" else "PREDICTED for"
    parts = [f"{basis} {hardware}", shlex.join(run.script.argv), counted(run.steps, "step")]
    described = (each.heading(trace) for each in STRATEGIES.values() if each.heading for trace in run.processes)
    parts += dict.fromkeys(filter(None, described)) or [f"{world.size:,} ranks" for world in worlds_of(run)[:1]]
    if chunks := main_chunks(run):
        parts.append(f"batch {sum(chunks)} = {as_sum(chunks)}")
    return parts


def time_basis(run: Run) -> str:
    if run.backend == "simulated":
        uses_link = sum(bool(device.peak_allocated_bytes) for device in run.devices) > 1
        return f"ESTIMATED, over {run.setup.link}" if uses_link else "ESTIMATED"
    return "measured on one shared GPU: not multi-GPU times" if run.shares_one_gpu else "measured"


def time_basis_key(run: Run) -> str:
    """Return `time_basis` as one word for programs."""
    if run.backend == "simulated":
        return "estimated"
    return "shared-card" if run.shares_one_gpu else "measured"


def main_chunks(run: Run) -> list[int]:
    """Return the chunks of the largest input to the first training call that split something."""
    calls = [call for trace in run.processes for call in trace.calls if call.inputs and len(call.devices) > 1]
    if not calls:
        return []
    call = next((call for call in calls if call.with_gradients), calls[0])
    return list(max(call.inputs, key=lambda tensor: tensor.bytes).chunks.values())


def verdict(run: Run) -> str:
    """Return the report's headline."""
    speed = _about_speed(run)
    return " ".join([*speed, _about_memory(run, is_alone=not speed)])


def _about_speed(run: Run) -> list[str]:
    """Return how one GPU compares and the largest other saving of time, where they are the most useful news."""
    if not is_whole(run) or any(finding.severity == "error" for finding in run.findings):
        return []
    step, one_gpu = run.step_seconds, _about_one_gpu(run)
    alone = (one_gpu and run.one_gpu_seconds) or step
    savings = [
        (saved, finding.rule)
        for finding in run.findings
        if finding.kind == "speed" and finding.severity == "warning" and (saved := finding.saves_seconds)
        if saved >= _NOTABLE_SAVING * step and not math.isclose(saved, step - alone)
    ]
    if not savings:
        return [one_gpu] if one_gpu else []
    saved, rule = max(savings)
    fix = f"Fixing {rule} would save about {saved / step:.0%} of a step."
    if not one_gpu or step < _ABOUT_AS_FAST * alone:
        return [fix]
    return [fix, one_gpu] if saved > step - alone else [one_gpu, fix]


def _about_one_gpu(run: Run) -> str | None:
    """Return how one GPU compares, if that is the most useful news."""
    if not (run.one_gpu_seconds and run.speed_up):
        return None
    loud = [finding for finding in run.findings if finding.severity != "note"]
    is_slow = any(finding.kind == "speed" for finding in loud)
    if (loud and not is_slow) or any(finding.kind == "speed" for finding in run.silenced):
        return None
    factor, is_sure = run.step_seconds / run.one_gpu_seconds, run.speed_up[1] < _ABOUT_AS_FAST
    if is_sure and (is_slow or factor >= _MUCH_FASTER):
        return f"One GPU would be about {f'{factor:.1f}× ' * (factor >= _ABOUT_AS_FAST)}as fast, by the estimate."
    if factor >= _MUCH_FASTER:
        return f"One GPU may be faster: the estimated speed-up over it is {factor_range(run.speed_up)}."
    return None


def _about_memory(run: Run, is_alone: bool) -> str:
    top = highest(run)
    peak = f"{gpu_label(run, top)} peaks at {format_size(top.peak_allocated_bytes)}{late_stage(top)}"
    if top.peak_range_bytes:
        peak += f" ({size_range(top.peak_range_bytes)} with other values)"
    idle = [device for device in run.devices if not device.peak_allocated_bytes]
    whole = is_whole(run)
    if (run.imbalance or 0) >= BALANCED:
        peak += f", {run.imbalance:.1f}× the others."
    elif run.imbalance and whole and is_alone:
        peak += f"; the GPUs {'in use ' * bool(idle)}are balanced."
    else:
        peak += "."
    peak = peak if whole else f"In the part that ran, {peak}"
    if top.needed_bytes:
        peak = f"{gpu_label(run, top)} would peak at {format_size(top.needed_bytes)} with no limit."
    elif idle and whole:
        numbers = ", ".join(str(device.index) for device in idle)
        peak += f" GPU {numbers} holds nothing" if len(idle) == 1 else f" GPUs {numbers} hold nothing"
        them = "it" if len(idle) == 1 else "them"
        peak += "." if any(device.in_job for device in idle) else f": no wrapper was given {them}."
    loud = [finding for finding in run.findings if finding.severity != "note"]
    fixes = [finding for finding in loud if finding.kind == "memory" and finding.saves_bytes]
    if fixes and (is_alone or full_peak(top) >= _NOTABLE_PEAK * (top.limit_bytes or top.total_bytes)):
        freed = fixes[0].saves_bytes or 0
        if len(fixes) > 1 and run.outlook:
            freed = max(map(full_peak, run.devices)) - run.outlook.peak_allocated_bytes
        else:
            fixes = fixes[:1]
        return f"{peak} {_fixes_free(fixes)} {format_size(freed)}."
    if is_alone and (imbalance := imbalance_of(run)) and not top.needed_bytes:
        peak += f" The main cause is {format_size(imbalance.leading.bytes)} more of {imbalance.leading.category}."
    return f"{peak} {counted(len(run.findings), 'finding')} below." if loud else peak


def size_range(sizes: tuple[int, int]) -> str:
    return " to ".join(map(format_size, sizes))


def _fixes_free(fixes: Sequence[Finding]) -> str:
    """Return the start of a sentence that says what these fixes free. A port is not called a change."""
    ports = [finding.ports_to for finding in fixes if finding.ports_to]
    changes = len(fixes) - len(ports)
    if not ports:
        return "One change frees" if changes == 1 else f"{changes} changes free"
    port = f"A port to {ports[0]}"
    return f"{port} and {counted(changes, 'other change')} free" if changes else f"{port} frees"


def gain(finding: Finding) -> str:
    if finding.kind == "memory" and finding.saves_bytes:
        return f"frees {format_size(finding.saves_bytes)}"
    return f"saves about {format_seconds(finding.saves_seconds)} a step" if finding.saves_seconds else ""


def closing(run: Run) -> str | None:
    """Return the sentence that follows the findings."""
    if run.outlook is None:
        # No rule speaks of a small gap, or of a run that gets no verdict, and none did in older files.
        imbalance = imbalance_of(run)
        if imbalance and not any(finding.kind == "memory" for finding in run.findings):
            is_settled = is_whole(run) and not run.silenced
            return imbalance.sentence + " dpdoctor knows no fix that saves much of that." * is_settled
        if run.findings or not is_whole(run):
            return None
        return "No findings in the ranks that ran." if worlds_of(run) else NO_FINDINGS
    balance = f", and the imbalance {run.outlook.imbalance:.2f}" if run.outlook.imbalance else ""
    peak = format_size(run.outlook.peak_allocated_bytes)
    scope = "" if is_whole(run) or highest(run).needed_bytes else " of the part that ran"
    return f"With the memory warnings fixed, the highest peak{scope} would be {peak}{balance}."


def card_needed(run: Run) -> str | None:
    top = max(run.devices, key=lambda device: device.peak_reserved_bytes + (device.context_bytes or 0))
    if top.context_bytes is None or not is_whole(run):
        return None
    total = top.peak_reserved_bytes + top.context_bytes
    return f"With its cache and context, {gpu_label(run, top)} needs a GPU of {-(-total * 10 // GIB) / 10:.1f} GiB."
