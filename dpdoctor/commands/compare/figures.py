"""Sets the runs of one job under different strategies side by side."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Mapping

from dpdoctor.analysis.absent_ranks import ranks_in
from dpdoctor.analysis.light_steps import light_steps, without_outlier
from dpdoctor.analysis.phases import lead_process, steady_steps
from dpdoctor.analysis.problems import is_whole
from dpdoctor.record.results import Arm, Comparison
from dpdoctor.record.run import Run
from dpdoctor.strategies.arms import StrategyArm
from dpdoctor.strategies.dp.speed.stages import step_range


def samples_per_step(run: Run) -> int | None:
    return _usual([trace.samples_by_step for trace in run.processes for _ in range(ranks_in(trace))])


def wrapped_rows_per_step(run: Run) -> int | None:
    return _usual([trace.wrapped_rows_by_step for trace in run.processes for _ in range(ranks_in(trace))])


def _usual(counts: list[dict[int, int]]) -> int | None:
    """Return the commonest total of a step over all processes, and the largest of equally common ones."""
    steps: Counter[int] = Counter()
    for by_step in counts:
        steps.update(by_step)
    return max(statistics.multimode(steps.values()), default=None)


def add_figures(comparison: Comparison, dp: Run, strategies: Mapping[str, StrategyArm]) -> None:
    """Add each arm's figures. `dp` is the script as written, which the cost model reads even if it is not an arm."""
    comparison.arms = {name: _arm(run, strategies[name]) for name, run in comparison.runs.items() if is_whole(run)}
    arms = comparison.arms
    if comparison.speed_is_measured:
        if "single" in arms and (alone := arms["single"].step_seconds):
            for arm in arms.values():
                arm.speed_up = [alone / arm.step_seconds] * 2 if arm.step_seconds else []
    elif is_whole(dp):
        # Steps that were measured on one physical GPU say nothing about each other.
        alone = arms["single"].step_seconds if "single" in arms and not dp.shares_one_gpu else None
        for name, arm in arms.items():
            centre = alone / arm.step_seconds if alone and arm.step_seconds else None
            arm.speed_up = strategies[name].estimated_speed_up(centre)


def _arm(run: Run, strategy: StrategyArm) -> Arm:
    lead = lead_process(run)
    # A simulation's wait for data is real time on a host that is busy simulating.
    left_out = ("data",) if run.backend == "simulated" else ()
    steps = [sum(span.seconds for span in spans if span.phase not in left_out) for spans in steady_steps(lead)]
    steps = [step.seconds for step in without_outlier(light_steps(run, lead))] or steps
    seconds = sum(phase.seconds for phase in run.phases if phase.name not in left_out)
    spread = [min(*steps, seconds), max(*steps, seconds)] if steps else []
    ends = [end - (run.step_seconds - seconds) for end in step_range(run) or ()]
    return Arm(samples_per_step(run), strategy.moved_bytes(run), seconds or None, spread, step_range_seconds=ends)
