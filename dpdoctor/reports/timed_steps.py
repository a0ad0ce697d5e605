"""Says which steps a measured time comes from."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from dpdoctor.analysis.light_steps import light_steps
from dpdoctor.analysis.phases import lead_process, steady_steps
from dpdoctor.record.light_steps import Obstacle
from dpdoctor.record.run import Run

_OBSTACLES: dict[Obstacle, str] = {
    "all-recorded": "Only the default run adds steps without them.",
    "few": "The run was too short for steps without them, which need an epoch of 14 batches.",
    "slow": "They add little to so long a step.",
    "unlike": "They stayed on, as the steps differ in their shapes, their calls or their memory.",
}


def source_of_times(run: Run) -> list[str]:
    """Return a note on the steps that were timed. A simulation, or an older file, has none."""
    trace = lead_process(run) if run.phases else None
    if trace is None or trace.light is None:
        return []
    hooked = _steps([spans[0].step for spans in steady_steps(trace)])
    if light := [found.step for found in light_steps(run, trace)]:
        return [f"Timed in {_steps(light)}, with dpdoctor's hooks off. The phases' shares are from {hooked}."]
    return [f"Timed in {hooked}, with dpdoctor's hooks on. {_OBSTACLES[trace.light.obstacle]}"]


def _steps(numbers: Sequence[int]) -> str:
    """Return the numbers as in "steps 3, 4 and 8 to 12"."""
    parts: list[str] = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        series = [str(number) for _, number in pairs]
        parts += series if len(series) < 3 else [f"{series[0]} to {series[-1]}"]
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    return f"{'step' if len(numbers) == 1 else 'steps'} {listed}"
