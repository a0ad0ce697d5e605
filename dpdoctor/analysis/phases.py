"""Finds where the time of a steady step goes, and how many bytes each phase moves."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from dpdoctor.analysis.batch_shapes import of_usual_size
from dpdoctor.analysis.light_steps import light_steps, without_outlier
from dpdoctor.record.basics import Site
from dpdoctor.record.light_steps import LightStep
from dpdoctor.record.run import Device, DevicePhase, Phase, Run
from dpdoctor.record.trace import Block, Span, Trace
from dpdoctor.strategies.registry import MODEL_PHASES, PHASES, phases_of

_BEFORE_FORWARD, _AFTER_BACKWARD = phases_of("inputs", "weights", "model", "outputs"), phases_of("gradients")
ORDER = ("data", *_BEFORE_FORWARD, "forward", "loss", "backward", *_AFTER_BACKWARD, "optimizer", "other")
_REPORTED_AS = {
    **dict.fromkeys(("checkpoint", "state-dict", "save", "unpickle"), "other"),
    **{name: phase.reported_as or name for name, phase in PHASES.items()},
}
_MOVES = phases_of("inputs", "weights", "outputs", "gradients")


def reported_as(phase: str) -> str:
    return _REPORTED_AS.get(phase, phase)


def steady_steps(trace: Trace) -> list[list[Span]]:
    """Return the spans of the steps that best show the loop: of the usual size, timed if any are, and never partial."""
    # A script that never trains has only its other steps to show.
    steps = of_usual_size(trace, training_steps(trace)) or ([] if trace.error else _steps(trace))
    return [spans for spans in steps if spans[0].timed] or [spans for spans in steps if spans[0].step > 1] or steps


def training_steps(trace: Trace) -> list[list[Span]]:
    """Return the spans of each whole step that trained, without any validation or saving around its training."""
    steps = [spans for spans in _steps(trace) if _trains(spans) and not (trace.error and spans[0].step > trace.steps)]
    untrained: dict[int | None, object] = {
        **{call.id: call.id for call in trace.direct_calls if not call.graphs_used},
        **{x.id: (x.site, x.with_gradients) for x in trace.calls if not any(y.got_gradient for y in x.outputs)},
    }
    # A pass that nothing trains on is part of the step if every step has it, as a teacher's is.
    passes = [{untrained.get(span.call) for span in spans} for spans in steps]
    validation = {call for call, key in untrained.items() if not all(key in each for each in passes)}
    fetches = [{span.site for span in spans if span.phase == "data"} for spans in steps]
    loaders = set.intersection(*fetches) if steps else set()
    return [
        [span for span in _without_validation(spans, validation, loaders) if span.stage not in ("validation", "saving")]
        for spans in steps
    ]


def _steps(trace: Trace) -> list[list[Span]]:
    by_step: dict[int, list[Span]] = defaultdict(list)
    for span in trace.spans:
        by_step[span.step].append(span)
    return [spans for step, spans in by_step.items() if step]


def _trains(spans: Sequence[Span]) -> bool:
    return any(span.phase in ("backward", "optimizer") for span in spans)


def _without_validation(spans: list[Span], calls: set[int | None], loaders: set[Site | None]) -> list[Span]:
    updates = [place for place, span in enumerate(spans) if _trains([span])]
    # What follows the last update is the loop's own tail, up to a fetch or a pass.
    tail = itertools.takewhile(lambda span: span.phase in ("other", "state-dict"), spans[updates[-1] + 2 :])
    head, rest = spans[: updates[0]], [*spans[updates[0] : updates[-1] + 2], *tail]
    # An epoch's first step opens with the fetch that ended the epoch before, and with that epoch's validation.
    if passes := [place for place, span in enumerate(head) if span.call in calls]:
        fetches = {x.site: place for place, x in enumerate(head) if x.phase == "data" and x.site in loaders}.values()
        start = max(passes[-1] + 1, min(fetches, default=0))
        head = [x for place, x in enumerate(head) if (place in fetches if x.phase == "data" else place >= start)]
    return head + rest


def lead_process(run: Run) -> Trace:
    """Return the process whose step a report gives: the one that trained longest."""
    return max((trace for trace in run.processes if trace.gpus and trace.spans), key=lambda trace: trace.steps)


def summarize_phases(run: Run) -> list[Phase]:
    """Return the lead process's phases. Each rank gives its own GPU's figures."""
    summaries = {
        process: _Summary(trace, without_outlier(light_steps(run, trace)))
        for process, trace in enumerate(run.processes)
        if trace.gpus and trace.spans
    }
    if not summaries:
        return []
    lead = next(summary for summary in summaries.values() if summary.trace is lead_process(run))
    phases = []
    for name in (name for name in ORDER if lead.has(name)):
        shares = [
            share
            for place, device in enumerate(run.devices)
            if (share := _share(name, place, run.source_of(device), summaries))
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


def reported_steps(trace: Trace) -> list[list[Span]]:
    """Return the spans of each step whose mean the report's phases are."""
    return [[span for spans in step.values() for span in spans] for step in _steps_by_phase(trace)]


def averaged_steps(trace: Trace) -> list[list[Span]]:
    """Return the steady steps, or under simulated accumulation one step with an update and its share of those without.

    The record drops steps that repeat, so the same step may stand here several times.
    """
    steady, trained = steady_steps(trace), training_steps(trace)
    updates = [spans for spans in trained if _updates(spans)]
    plain = [spans for spans in steady if _trains(spans) and not _updates(spans)]
    if not (updates and plain) or any(span.work is None for span in updates[0]):
        return steady
    # Where only one update was seen, the steps up to it are counted.
    numbers = ([0, *x.first_updates] for x in trace.optimizers if x.first_updates)
    period = min((each[-1] - each[-2] for each in numbers), default=0)
    if period <= len(steady):
        return steady
    # The first update also makes the optimizer's state, and DDP's buckets change after it.
    rest = list(itertools.islice(itertools.cycle(plain), period - 1))
    return [rest[0], updates[min(1, len(updates) - 1)], *rest[1:]]


def _updates(spans: Sequence[Span]) -> bool:
    return any(span.phase == "optimizer" for span in spans)


def _steps_by_phase(trace: Trace) -> list[dict[str, list[Span]]]:
    steps: list[dict[str, list[Span]]] = []
    averaged = averaged_steps(trace)
    for spans in averaged:
        steps.append(defaultdict(list))
        for span in spans:
            steps[-1][reported_as(span.phase)].append(span)
    if trace.ending == "finished" and len(steps) > 1:
        # The script's last step runs on into whatever follows its loop.
        last = max(range(len(steps)), key=lambda place: (averaged[place][0].step, place))
        steps[last]["other"] = steps[last - 1]["other"]
    return steps


class _Summary:
    def __init__(self, trace: Trace, light: Sequence[LightStep]) -> None:
        self.trace = trace
        self._steps = _steps_by_phase(trace)
        self._kept = {name: self._kept_by(name) for name in MODEL_PHASES}
        # The light steps give the step's time and its wait for data. The other phases share the rest as they did.
        # Their steps are alike then, so a phase that took longer in one met a pause, such as a garbage collection.
        self._usual: Callable[[Iterable[float]], float] = min if light else statistics.fmean
        self._data: float | None = None
        self._pace = 1.0
        if light and (rest := sum(self.seconds(name) for name in ORDER if name != "data" and self.has(name))):
            self._data = statistics.fmean(step.data_seconds for step in light)
            self._pace = max(0.0, statistics.fmean(step.seconds for step in light) - self._data) / rest

    def has(self, name: str) -> bool:
        return any(step.get(name) for step in self._steps)

    def seconds(self, name: str) -> float:
        """Return the phase's mean time, so that one that comes only in some steps, as under accumulation, counts."""
        if name == "data" and self._data is not None:
            return self._data
        return self._pace * self._usual(sum(span.seconds for span in step[name]) for step in self._steps)

    def device_seconds(self, name: str, device: int) -> float | None:
        if not any(device in span.device_seconds for step in self._steps for span in step[name]):
            return None
        if name == "data" and self._data is not None:
            return self._data
        return self._pace * self._usual(
            sum(x.device_seconds.get(device, 0) for x in step[name]) for step in self._steps
        )

    def bytes(self, name: str, device: int) -> int | None:
        if name in self._kept:
            return self._kept[name][device]
        if name not in _MOVES:
            return None
        return max((sum(span.moved_bytes.get(device, 0) for span in step[name]) for step in self._steps), default=0)

    def _kept_by(self, name: str) -> Counter[int]:
        """Return the most that a step's passes had made and still held as one returned: outputs and activations."""
        kept: Counter[int] = Counter()
        made: list[Block] = []
        for span in self._steps[0][name] if self._steps else ():
            made += (x for x in self.trace.blocks if span.start < x.born < span.end and x.role != "workspace")
            made = [block for block in made if block.died is None or block.died > span.end]
            held: Counter[int] = Counter()
            for block in made:
                held[block.device] += block.requested
            kept |= held
        return kept
