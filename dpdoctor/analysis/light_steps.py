"""Finds the script's own step time, in the steps that ran with the tracker's hooks off."""

from __future__ import annotations

from dpdoctor.record.light_steps import LightStep
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Trace

_MIN_STEPS = 2


def light_steps(run: Run, trace: Trace) -> list[LightStep]:
    """Return the process's light steps that show the script's own time, or none if there are too few."""
    # A rank waits for another's hooks.
    ranks = [other for other in run.processes if trace.collectives and other.collectives and other.steps]
    numbers = [{found.step for found in each.light.steps} if each.light else set() for each in (trace, *ranks)]
    shared = set.intersection(*numbers)
    # The first of a series follows the tracker's bookkeeping, and finds the queues empty and the caches cold.
    steps = [found for found in trace.light.steps if {found.step - 1, found.step} <= shared] if trace.light else []
    return steps if len(steps) >= _MIN_STEPS else []


def without_outlier(steps: list[LightStep]) -> list[LightStep]:
    """Return the steps with the second slowest in place of the slowest.

    A mean then shows a loader's bursts, which a median would hide, and not a single pause of the host.
    """
    ordered = sorted(steps, key=lambda found: found.seconds)
    return [*ordered[:-1], ordered[-2]] if len(ordered) > _MIN_STEPS else ordered
