"""Finds where the time of a steady step goes, and how many bytes each phase moves."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from dpdoctor.record.run import Device, DevicePhase, Phase, Run
from dpdoctor.record.trace import Span, Trace
from dpdoctor.strategies.registry import MODEL_PHASES, PHASES, phases_of

_BEFORE_FORWARD, _AFTER_BACKWARD = phases_of("inputs", "weights", "model", "outputs"), phases_of("gradients")
ORDER = ("data", *_BEFORE_FORWARD, "forward", "loss", "backward", *_AFTER_BACKWARD, "optimizer", "other")
_REPORTED_AS = {"checkpoint": "other", **{name: phase.reported_as or name for name, phase in PHASES.items()}}
_MOVES = phases_of("inputs", "weights", "outputs", "gradients")


def steady_steps(trace: Trace) -> list[list[Span]]:
    """Return the spans of the steps that best show the loop's speed: timed ones if any, and never a partial one."""
    by_step: dict[int, list[Span]] = defaultdict(list)
    for span in trace.spans:
        by_step[span.step].append(span)
    by_step.pop(0, None)
    training = {step: _without_validation(spans) for step, spans in by_step.items() if _trains(spans)}
    if trace.error:
        training = {step: spans for step, spans in training.items() if step <= trace.steps}
    # A script that never trains has only its other steps to show.
    steps = list(training.values() if training or trace.error else by_step.values())
    return [spans for spans in steps if spans[0].timed] or steps[1:] or steps


def _trains(spans: Sequence[Span]) -> bool:
    return any(span.phase in ("backward", "optimizer") for span in spans)


def _without_validation(spans: list[Span]) -> list[Span]:
    last = max(place for place, span in enumerate(spans) if _trains([span]))
    # The span after the last update is the loop's own tail.
    return spans[: last + 2]


def lead_process(run: Run) -> Trace:
    """Return the process whose step a report gives: the one that trained longest."""
    return max((trace for trace in run.processes if trace.gpus and trace.spans), key=lambda trace: trace.steps)


def summarize_phases(run: Run) -> list[Phase]:
    """Return the lead process's phases. Each rank gives its own GPU's figures."""
    summaries = {process: _Summary(trace) for process, trace in enumerate(run.processes) if trace.gpus and trace.spans}
    if not summaries:
        return []
    lead = next(summary for summary in summaries.values() if summary.trace is lead_process(run))
    phases = []
    for name in (name for name in ORDER if lead.has(name)):
        shares = [
            share for place, device in enumerate(run.devices) if (share := _share(name, place, device, summaries))
        ]
        total = sum(share.bytes or 0 for share in shares) if name in (*_MOVES, *MODEL_PHASES) else None
        phases.append(Phase(name, lead.seconds(name), total, shares))
    return phases


def _share(name: str, place: int, device: Device, summaries: dict[int, _Summary]) -> DevicePhase | None:
    views = [(summaries[process], index) for process, index in device.seen_as.items() if process in summaries]
    if not views or not device.peak_allocated_bytes:
        return None
    summary, index = max(views, key=lambda view: view[0].trace.gpus[view[1]].peak_allocated_bytes)
    return DevicePhase(place, summary.device_seconds(name, index), summary.bytes(name, index))


class _Summary:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._steps: list[dict[str, list[Span]]] = []
        for spans in steady_steps(trace):
            self._steps.append(defaultdict(list))
            for span in spans:
                self._steps[-1][_REPORTED_AS.get(span.phase, span.phase)].append(span)
        if trace.ending == "finished" and len(self._steps) > 1:
            # The script's last step runs on into whatever follows its loop.
            self._steps[-1]["other"] = self._steps[-2]["other"]
        self._kept = {name: self._kept_by(name) for name in MODEL_PHASES}

    def has(self, name: str) -> bool:
        return any(step.get(name) for step in self._steps)

    def seconds(self, name: str) -> float:
        """Return the phase's mean time, so that one that comes only in some steps, as under accumulation, counts."""
        return statistics.fmean(sum(span.seconds for span in step[name]) for step in self._steps)

    def device_seconds(self, name: str, device: int) -> float | None:
        spans = [span for step in self._steps for span in step[name] if device in span.device_seconds]
        return sum(span.device_seconds[device] for span in spans) / len(self._steps) if spans else None

    def bytes(self, name: str, device: int) -> int | None:
        if name in self._kept:
            return self._kept[name][device]
        if name not in _MOVES:
            return None
        return max((sum(span.moved_bytes.get(device, 0) for span in step[name]) for step in self._steps), default=0)

    def _kept_by(self, name: str) -> Counter[int]:
        """Return what the model made and still held as it returned: outputs, and activations for backward."""
        kept: Counter[int] = Counter()
        for span in self._steps[0][name] if self._steps else ():
            for block in self.trace.blocks:
                outlives = block.died is None or block.died > span.end
                if span.start < block.born < span.end and outlives and block.role != "workspace":
                    kept[block.device] += block.requested
        return kept
