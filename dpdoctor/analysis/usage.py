"""Collects the calls of each wrapper that splits a batch, and the parts of the timeline that belong to them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from dpdoctor.analysis.layers import trainable_bytes, weight_bytes
from dpdoctor.analysis.timeline import NEVER, Blocks
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Call, Span, Trace, Transfer, Wrapper
from dpdoctor.strategies.registry import phases_of


@dataclass
class Usage:
    """A wrapper that really split its work, and the calls of it that the record kept."""

    process: int
    trace: Trace
    wrapper: Wrapper
    calls: list[Call]

    @cached_property
    def typical(self) -> Call:
        """Return a training call with the largest batch."""
        return max(self.calls, key=lambda call: (is_trained(call), sum(tensor.bytes for tensor in call.inputs)))

    @property
    def source_device(self) -> int:
        return self.typical.devices[0]

    @property
    def replicas(self) -> int:
        return len(self.typical.devices)

    @property
    def weight_bytes(self) -> int:
        return weight_bytes(self.wrapper.layers)

    @property
    def trainable_bytes(self) -> int:
        return trainable_bytes(self.wrapper.layers)

    def spans(self, phase: str, call: Call) -> list[Span]:
        return [span for span in self.trace.spans if span.phase == phase and span.call == call.id]

    def rows(self, blocks: Blocks, device: int | None = None) -> pd.Series[bool]:
        mine = blocks["process"] == self.process
        return mine if device is None else mine & (blocks["device"] == device)

    def end_of_step(self, step: int) -> float:
        """Return the tick at which the step ends, or NEVER if the record does not reach past it."""
        if self.trace.light and self.trace.light.steps:
            # Light steps are not recorded. What the first of them replaces is freed in the next step that is.
            later = (call.step for call in self.calls if call.step >= step and is_trained(call))
            step = next(later, self.trace.steps + 1)
        return next((span.start for span in self.trace.spans if span.step > step), NEVER)


def usages(run: Run) -> Iterator[Usage]:
    """Yield each wrapper's usage. A model that is rebuilt or reloaded, as for each fold, has one: one fix serves."""
    for process, trace in enumerate(run.processes):
        found: list[Usage] = []
        for wrapper in trace.wrappers:
            calls = [call for call in trace.calls if call.wrapper == wrapper.id and len(call.devices) > 1]
            if not calls:
                continue
            usage = Usage(process, trace, wrapper, calls)
            if earlier := next((earlier for earlier in found if _takes_over_from(earlier, usage)), None):
                earlier.calls += calls
            else:
                found.append(usage)
        yield from found


def _takes_over_from(earlier: Usage, later: Usage) -> bool:
    """Return whether a model with the same layers is called from the same line, once the earlier one is done with."""

    def build(usage: Usage) -> object:
        layers = [(layer.path, layer.parameter_bytes, layer.frozen_bytes) for layer in usage.wrapper.layers]
        return usage.wrapper.module_type, usage.wrapper.devices, layers

    first = later.calls[0]
    return (
        build(earlier) == build(later)
        and earlier.calls[-1].step < first.step
        and any(call.site == first.site for call in earlier.calls)
    )


def is_trained(call: Call) -> bool:
    return any(output.got_gradient for output in call.outputs)


def site_of_call(trace: Trace, call: int) -> Site | None:
    return next((span.site for span in trace.spans if span.call == call and span.site), None)


def under_trainer(trace: Trace) -> bool:
    """Return whether Hugging Face's Trainer builds the wrapper and runs the loop. A fix must then be in its terms."""
    return "transformers" in trace.frameworks


def gathered_rows(blocks: Blocks, usage: Usage, call: Call, outputs: list[Transfer]) -> pd.Series[bool]:
    """Select the blocks of these outputs of the call. Outputs of one size are gathered in order."""
    made = blocks[usage.rows(blocks) & (blocks["call"] == call.id) & blocks["phase"].isin(phases_of("outputs"))]
    made = made.sort_values("born")
    labels = []
    for output in outputs:
        alike = [other for other in call.outputs if other.bytes == output.bytes]
        place = next(place for place, other in enumerate(alike) if other is output)
        matches = made.index[(made["requested"] == output.bytes) & (made["device"] == output.device)]
        # Another fix may have taken some of them out already.
        labels += list(matches[place : place + 1] if len(matches) >= len(alike) else matches[-1:])
    return pd.Series(blocks.index.isin(labels), blocks.index)
