"""How a run ended."""

from __future__ import annotations

from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run, died_of_memory
from dpdoctor.record.trace import ScriptError, Trace


def ended_well(run: Run) -> bool:
    return run.script.ending in ("finished", "stopped")


def ran(run: Run) -> bool:
    """It ended well, and used a GPU."""
    return ended_well(run) and run.highest_peak > 0


def obstacle_of(run: Run) -> ScriptError | None:
    return next((trace.obstacle for trace in run.processes if trace.obstacle), None)


def out_of_memory_site(run: Run) -> Site | None:
    return next((trace.out_of_memory.site for trace in run.processes if trace.out_of_memory), None)


def is_cut_short(trace: Trace) -> bool:
    """Memory ran out before the second backward pass, in which the optimizer's state meets the activations."""
    return died_of_memory(trace) and len({span.step for span in trace.spans if span.phase == "backward"}) < 2
