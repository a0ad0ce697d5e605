"""Says which strategy to take."""

from __future__ import annotations

import math

from dpdoctor.analysis.devices import full_peak
from dpdoctor.analysis.problems import is_whole, problem_of
from dpdoctor.record.results import Comparison
from dpdoctor.record.run import Run
from dpdoctor.strategies.dp.record import ReplicaObservations
from dpdoctor.strategies.registry import STRATEGIES
from dpdoctor.units import format_size

# The problems that say something of a strategy, and so leave it to be compared with the others.
RESULTS = ("out-of-memory", "out-of-memory-caught", "script-failed")
# Less than this is not worth a second GPU, or a port.
_WORTHWHILE = 1.2
# Their fixes keep DataParallel.
_FIXES = {
    "loss-on-output-device": "the loss",
    "unused-gathered-output": "the unused output",
    "input-on-gpu0": "the inputs",
    "work-outside-wrapper": "the unwrapped module",
    "chained-wrappers": "the chained wrappers",
    "checkpoint-kept-on-gpu": "the checkpoint",
}


def verdict(comparison: Comparison, original: Run | None = None) -> str:
    """Return which strategy to take. `original` is the script as written, unless the DDP arm is the user's port."""
    choice = _choice(comparison)
    seen = (trace.observations.of(ReplicaObservations) for trace in (original.processes if original else ()))
    site = next((found.compares_samples_at for found in seen if found.compares_samples_at), None)
    if site is None or "ddp" not in comparison.runs:
        return choice
    return (
        f"A plain port to DDP would train something else: the loss of {site.file}:{site.line} compares the samples of "
        "the batch with each other, and each rank would see only its own. `dpdoctor fix --ddp` gathers them, which "
        f"the DDP figures here leave out. With that: {choice[0].lower()}{choice[1:]}"
    )


def _choice(comparison: Comparison) -> str:
    runs = {name: run for name, run in comparison.runs.items() if is_whole(run)}
    if any(run.script.ending == "interrupted" for run in comparison.runs.values()):
        return "Interrupted before every strategy had run, so there is no verdict."
    ported = comparison.runs.get("ddp")
    if runs and ported is not None and not is_whole(ported) and not ported.met_out_of_memory:
        return (
            "No verdict on DDP, since its arm did not run to the end. If the script relies on its batch size, give "
            "--batch N with {batch} among its arguments; or give a port of your own with --ddp-script FILE."
        )
    if not runs:
        return "The script ran under none of these strategies."
    # The geometric middle, since the ranges are factors.
    pace = {name: math.sqrt(math.prod(arm.speed_up)) for name, arm in comparison.arms.items() if arm.speed_up}
    if comparison.speed_is_measured and not pace:
        pace = {name: 1 / arm.step_seconds for name, arm in comparison.arms.items() if arm.step_seconds}
    peak = {name: format_size(run.highest_peak) for name, run in runs.items()}
    basis = "" if comparison.speed_is_measured else " by the estimate"

    if "single" in runs and len(runs) > 1 and all(pace.get(name, math.inf) < _WORTHWHILE for name in runs):
        return f"Stay on one GPU: the job fits there in {peak['single']}, and more GPUs do not make it faster{basis}."
    if "ddp" not in runs:
        chosen = "dp" if "dp" in runs else "single"
        return (
            f"{'Keep DataParallel' if chosen == 'dp' else 'Stay on one GPU'}: {_why_alone(comparison, chosen, peak)}."
        )
    if "dp" not in runs:
        if fix := _best_fix(comparison.runs.get("dp")):
            return f"Fix {fix[0]} and keep DataParallel, at {format_size(fix[1])}, or switch to DDP, at {peak['ddp']}."
        return f"Switch to DDP: {_why_alone(comparison, 'ddp', peak)}."

    dp, ddp = runs["dp"].highest_peak, runs["ddp"].highest_peak
    faster = pace["ddp"] / pace["dp"] if {"dp", "ddp"} <= pace.keys() else 1.0
    fix = _best_fix(runs["dp"])
    if faster >= _WORTHWHILE:
        change = "rises" if ddp > dp else "falls"
        memory = f"the highest peak {change} from {peak['dp']} to {peak['ddp']}"
        lowest = min(comparison.ddp_options.values(), default=ddp)
        if ddp > dp and lowest < 0.95 * ddp:
            memory += f" ({format_size(lowest)} with the options above)"
        elif fix and fix[1] < ddp:
            memory += f"; for memory alone, fix {fix[0]} and keep DataParallel, at {format_size(fix[1])}"
        how_fast = f"{faster:.1f}× as fast as" if comparison.speed_is_measured else "faster than"
        return f"Switch to DDP: it is {how_fast} DataParallel{basis}, and {memory}."
    if fix and fix[1] < 1.1 * ddp:
        return (
            f"Fix {fix[0]} and keep DataParallel: that peaks at {format_size(fix[1])} against DDP's {peak['ddp']}, "
            f"and DDP is hardly faster{basis}."
        )
    if ddp < 0.9 * dp:
        return f"Switch to DDP for its memory, {peak['ddp']} against {peak['dp']}; it is hardly faster{basis}."
    return f"Keep DataParallel: DDP is hardly faster{basis}, and peaks at {peak['ddp']} against {peak['dp']}."


def _why_alone(comparison: Comparison, chosen: str, peak: dict[str, str]) -> str:
    failures = [
        f"{STRATEGIES[name].title} {_how_it_ended(run)}" for name, run in comparison.runs.items() if not is_whole(run)
    ]
    return f"it peaks at {peak[chosen]}" + (f", and {' and '.join(failures)}" if failures else "")


def _how_it_ended(run: Run) -> str:
    if run.met_out_of_memory:
        return "runs out of memory"
    return "fails" if (problem := problem_of(run)) and problem.cause in RESULTS else "could not be tried"


def _best_fix(dp: Run | None) -> tuple[str, int] | None:
    """Return the best fix that keeps DataParallel, and the highest peak after it."""
    found = [f for f in dp.findings if f.rule in _FIXES and f.severity == "warning" and f.saves_bytes] if dp else []
    if dp is None or not found:
        return None
    best = max(found, key=lambda finding: finding.saves_bytes or 0)
    after = max(map(full_peak, dp.devices)) - (best.saves_bytes or 0)
    return None if any(after > (device.limit_bytes or after) for device in dp.devices) else (_FIXES[best.rule], after)
