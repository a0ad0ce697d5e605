"""The last step's gradients stay on the GPU through the next forward pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpdoctor.analysis.fix_text import comment, with_example
from dpdoctor.analysis.timeline import NEVER, Blocks, freed_by, joined
from dpdoctor.record.observations import Clearing
from dpdoctor.record.trace import Trace
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.registry import MODEL_PHASES
from dpdoctor.units import format_size

EXAMPLE = "optimizer.zero_grad()\nloss = criterion(model(x), y)\nloss.backward()\noptimizer.step()"

_LIGHTNING = (
    "Lightning clears the gradients after training_step. Override the module's optimizer_step, so that it calls "
    "super().optimizer_step(*args, **kwargs) and then self.zero_grad()."
)


class _Step(NamedTuple):
    """The ticks at which a step's forward pass and backward pass begin, and at which the latter ends."""

    forward: int
    backward: int
    end: int


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    traces = evidence.run.processes
    faults = {place: (found, _steps(trace)) for place, trace in enumerate(traces) if (found := _clearing(trace))}
    faults = {place: (found, steps) for place, (found, steps) in faults.items() if steps}
    if not faults:
        return

    def what_if(blocks: Blocks) -> Blocks:
        for place, (found, steps) in faults.items():
            blocks = (_freed_early if found.sets_to_none else _made_anew)(blocks, place, steps)
        return blocks

    severity = evidence.memory_severity(evidence.timeline.saving(what_if))
    if severity is None:
        return
    place, (clearing, steps) = next(iter(faults.items()))
    gradients = evidence.timeline.blocks[_gradients(evidence.timeline.blocks, place)]
    alive = (gradients[(gradients["born"] < step.forward) & (gradients["died"] > step.forward)] for step in steps)
    size = format_size(max(found.groupby("device")["size"].sum().max() for found in alive if len(found)))
    if clearing.sets_to_none:
        cause, prose = "zero_grad comes after the forward pass", "Call zero_grad before the forward pass."
    else:
        cause = "With set_to_none=False, zero_grad frees nothing"
        prose = (
            "Leave out set_to_none=False, and call zero_grad before the forward pass. The optimizer then skips a "
            "parameter that gets no gradient, to which it now applies momentum and weight decay."
        )
    fix = with_example(prose, EXAMPLE)
    if clearing.sets_to_none and not {"lightning", "pytorch_lightning"}.isdisjoint(traces[place].frameworks):
        fix = comment(_LIGHTNING)
    message = f"{cause}, so the last step's gradients, {size}, lie beside this step's activations."
    yield Diagnosis(severity, clearing.site, message, fix, what_if)


def _clearing(trace: Trace) -> Clearing | None:
    """Return the first `zero_grad` that keeps the gradients."""
    clearings = trace.observations.clearings
    # With several backward passes, as a GAN has, one may make gradients that only the late call clears.
    if len({span.site for span in trace.spans if span.phase == "backward" and span.step}) != 1:
        return None
    if all(found.sets_to_none for found in clearings):
        return next((found for found in clearings if found.is_late), None)
    # Which gradients a call leaves is known only for one optimizer that takes each pass's.
    steps = [optimizer.steps for optimizer in trace.optimizers if optimizer.steps]
    is_simple = len(clearings) == len(steps) == 1 and min(clearings[0].calls, steps[0]) >= max(trace.steps - 1, 2)
    return clearings[0] if is_simple else None


def _steps(trace: Trace) -> list[_Step]:
    """Return each recorded backward pass, with the first of the forward passes that led to it."""
    steps: list[_Step] = []
    forward = None
    for span in trace.spans:
        if span.phase == "backward" and forward is not None:
            steps.append(_Step(forward, span.start, span.end))
            forward = None
        elif span.phase == "backward" and steps:
            steps[-1] = steps[-1]._replace(end=span.end)
        elif span.stage != "training" or span.phase in ("optimizer", "data"):
            forward = None
        elif forward is None and span.phase in ("scatter", "forward", *MODEL_PHASES):
            forward = span.start
    return steps


def _gradients(blocks: Blocks, process: int) -> pd.Series[bool]:
    return (blocks["process"] == process) & (blocks["category"] == "gradient") & (blocks["step"] > 0)


def _freed_early(blocks: Blocks, process: int, steps: list[_Step]) -> Blocks:
    """Free the gradients that die between a forward pass and its backward pass as that forward pass begins."""
    forwards, backwards = (np.array([*(step[part] for step in steps), NEVER]) for part in (0, 1))
    place = np.searchsorted(backwards, blocks["died"].to_numpy()).clip(max=len(steps))
    start = pd.Series(forwards[place], blocks.index)
    return freed_by(blocks, _gradients(blocks, process) & (blocks["born"] < start), start)


def _made_anew(blocks: Blocks, process: int, steps: list[_Step]) -> Blocks:
    """Free the lasting gradients before each forward pass. What the backward pass adds to one then takes its place."""
    first, *later = steps
    ends = [*(step.forward for step in later), NEVER]

    def made_in(step: _Step) -> Blocks:
        made = blocks[(blocks["process"] == process) & blocks["born"].between(step.backward, step.end)]
        # Every pass allocates in the same order.
        made = made.sort_values("born", ascending=False)
        return made.assign(order=made.groupby(["device", "requested"]).cumcount())

    lasting = made_in(first)
    lasting = lasting[_gradients(lasting, process) & (lasting["died"] > (later[-1].backward if later else NEVER))]
    keys, died, added = ["device", "requested", "order"], blocks["died"].copy(), []
    died[lasting.index] = ends[0]
    for step, end in zip(later, ends[1:], strict=True):
        made = made_in(step)
        ours, theirs = (pd.MultiIndex.from_frame(part[keys]) for part in (lasting, made))
        died[made.index[theirs.isin(ours)]] = end
        added.append(lasting[~ours.isin(theirs)].drop(columns="order").assign(born=float(step.backward), died=end))
    return joined(blocks.assign(died=died), *added)


RULE = Rule("gradients-kept-through-forward", "memory", check)
