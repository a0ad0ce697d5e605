"""Builds the step that what-ifs change from the spans behind a report's phases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dpdoctor.analysis.communication import links_of
from dpdoctor.analysis.phases import averaged_steps, lead_process, steady_steps
from dpdoctor.analysis.usage import Usage, is_trained, usages
from dpdoctor.hardware import costs
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Call, Span
from dpdoctor.record.work import BATCH_TIMES, GPU_TIMES, HOST_TIMES, Work
from dpdoctor.strategies.dp.speed.measured import measured_work
from dpdoctor.strategies.dp.speed.step import COPYING_PHASES, WEIGHT_PHASES, Stage, Step

# How often a phase reads or writes each weight, whatever the batch.
_WEIGHT_PASSES = {"apply": 1, "backward": 3}
_MAX_HOST_CORRECTIONS = 25
_MAX_STEPS_REPLAYED = 4


def step_of(run: Run, found: Sequence[Usage]) -> Step | None:
    """Return the report's step, or None if it has none in which a batch was split."""
    if not run.phases:
        return None
    trace = lead_process(run)
    split = {call.id: (usage, call) for usage in found if usage.trace is trace for call in usage.calls}

    def calls_in(spans: Sequence[Span]) -> list[tuple[Usage, Call]]:
        return [split[call] for call in sorted(split.keys() & {span.call for span in spans})]

    def rank(spans: Sequence[Span]) -> int:
        return max((1 + is_trained(call) for _, call in calls_in(spans)), default=0)

    spans = max(steady_steps(trace), key=rank, default=[])
    calls = calls_in(spans)
    if not calls:
        return None
    links = links_of(run, trace)
    model = costs.CostModel(links.gpu, links.link, links.calibration)
    spans = [span for span in spans if span.phase != "data"]
    works, is_complete = [span.work or {} for span in spans], True
    if is_measured := any(span.work is None for span in spans):
        works, is_complete = measured_work(run, model, spans, calls)
    stages = [
        _stage(model, span, list(work.values()) or [Work()], calls) for span, work in zip(spans, works, strict=True)
    ]
    return _scaled_to_report(run, Step(stages, calls, model, links, 0.0, 1.0, is_complete), is_measured)


def unsplit_step_of(run: Run) -> Step | None:
    """Return the step of a job in which no wrapper split a batch, or None if its ops were not seen."""
    if not run.phases:
        return None
    trace = lead_process(run)
    links = links_of(run, trace)
    model = costs.CostModel(links.gpu, links.link, links.calibration)
    # Under accumulation the steps differ, so several are replayed as one.
    steps = averaged_steps(trace)
    # The last one that is replayed stands for those after it too.
    counts = [*[1] * (_MAX_STEPS_REPLAYED - 1), len(steps) - _MAX_STEPS_REPLAYED + 1]
    spans = [(x, count) for spans, count in zip(steps, counts, strict=False) for x in spans if x.phase != "data"]
    if any(span.work is None for span, _ in spans):
        return None
    stages = []
    for span, count in spans:
        passes = _WEIGHT_PASSES.get("apply" if span.phase == "forward" else span.phase, 0)
        weight_traffic = model.memory_seconds(passes * trace.parameter_bytes)
        work = _with_fixed_part(sum((span.work or {}).values(), Work()), span.phase, weight_traffic)
        # A replay runs a stage's parts one after another, so it gets only the link time that is exposed.
        work = replace(work, link=max(0.0, work.link - work.hidden)).scaled(count, *HOST_TIMES, *GPU_TIMES)
        stages.append(Stage(span.phase, work, work))
    return _scaled_to_report(run, Step(stages, [], model, links, 0.0, 1 / max(len(steps), 1), True), is_measured=False)


def step_range(run: Run) -> tuple[float, float] | None:
    """Return the low and the high end of the report's step, or None if it was measured."""
    step = (step_of(run, list(usages(run))) or unsplit_step_of(run)) if run.backend == "simulated" else None
    return step.seconds_range() if step else None


def _scaled_to_report(run: Run, step: Step, is_measured: bool) -> Step | None:
    reported = {phase.name: phase.seconds for phase in run.phases}
    other = step.total("other")
    between = other.host_seconds + other.gpu_seconds
    # A loop with no DataLoader makes its batches between the steps.
    idle = reported.get("data", 0.0) + max(0.0, reported.get("other", 0.0) - between)
    busy = sum(reported.values()) - idle
    if busy <= 0 or not step.busy_seconds:
        return None
    # A span's time does not show a host that is faster than the model's, since the host runs ahead. The step's does.
    for _ in range(_MAX_HOST_CORRECTIONS if is_measured else 0):
        if step.busy_seconds > 1.1 * busy:
            step = step.changed(lambda _, work: work.scaled(0.9, *HOST_TIMES))
    if reported.get("data") and not is_measured:
        # A wait for data empties the GPU's queue, so no earlier kernel hides the host's work that follows.
        drained = replace(step, stages=[Stage("other", Work(syncs=1), Work(syncs=1)), *step.stages])
        step = min(step, drained, key=lambda each: round(abs(each.busy_seconds / busy - 1), 2))
    pace = step.pace * busy / step.busy_seconds
    return replace(step, idle_seconds=idle, loading_seconds=reported.get("data", 0.0), pace=pace)


def _stage(model: costs.CostModel, span: Span, works: list[Work], calls: Sequence[tuple[Usage, Call]]) -> Stage:
    own = [(usage, call) for usage, call in calls if call.id == span.call] if span.phase == "apply" else []
    weights = sum(usage.weight_bytes for usage, _ in own or calls)
    weight_traffic = model.memory_seconds(weights * _WEIGHT_PASSES.get(span.phase, 0))
    works = [_with_fixed_part(work, span.phase, weight_traffic) for work in works]
    total = sum(works, Work())
    busiest = Work(*map(max, zip(*(vars(work).values() for work in works), strict=True)))

    # The autograd engine has a thread for each GPU. Everything else shares the GIL.
    work = busiest if span.phase in ("backward", "loss-backward") else replace(busiest, host=total.host)
    if work.syncs:
        work = replace(work, host_copies=total.host_copies)

    if span.phase in COPYING_PHASES:
        unsplit = Work(host_copies=total.host_copies, syncs=total.syncs)
    else:
        unsplit = replace(work, link=0.0, **{name: getattr(total, name) for name in (*BATCH_TIMES, "host_copies")})
    if own:
        # Only the wrapper's threads are new in each step.
        alone = max(0.0, work.host / len(works) - model.host.replica_thread)
        unsplit = replace(unsplit, host=alone, plans=0, planning=0.0)

    moved = span.moved_bytes.values() if work.link else [0]
    # Weights go round a ring, to all GPUs at once.
    size = max(moved, default=0) if span.phase in WEIGHT_PHASES else sum(moved)
    return Stage(
        span.phase, work, unsplit, size, any(call.cudnn_benchmark for _, call in own), span.phase not in WEIGHT_PHASES
    )


def _with_fixed_part(work: Work, phase: str, weight_traffic: float) -> Work:
    """Count what the kernels spend on the weights as time that does not grow with the batch."""
    if phase in ("optimizer", *WEIGHT_PHASES):
        return replace(work, arithmetic=0.0, memory=0.0, fixed=work.fixed + work.arithmetic + work.memory)
    part = min(work.memory, weight_traffic)
    return replace(work, memory=work.memory - part, fixed=work.fixed + part)
