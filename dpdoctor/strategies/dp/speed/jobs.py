"""Replays a job's step on another number of GPUs, at the same global batch or a multiple of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dpdoctor.analysis.categories import category_of
from dpdoctor.analysis.phases import lead_process, steady_steps
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Span, Trace
from dpdoctor.record.work import BATCH_TIMES
from dpdoctor.strategies.dp.speed import one_gpu
from dpdoctor.strategies.dp.speed.stages import unsplit_step_of
from dpdoctor.strategies.dp.speed.step import COPYING_PHASES, WEIGHT_PHASES, Stage, Step

_GROWS_WITH_THE_BATCH = ("input", "activation", "loss", "backward-temporary")


class UnknownBound(Exception):
    """The step cannot be replayed on other GPUs. The message ends a sentence that says why."""


@dataclass(frozen=True)
class Job:
    step: Step
    gpus: int
    batch: int | None
    # For each strategy: the step on a number of GPUs, at a multiple of the batch.
    replays: dict[str, Callable[[int, float], Step]]
    # Of the whole batch; and what the fullest GPU has left.
    activation_bytes: float
    spare_bytes: int

    def fits(self, gpus: int, factor: float) -> bool:
        return self.activation_bytes * (factor / gpus - 1 / self.gpus) <= max(0, self.spare_bytes)


def job_of(run: Run, split: Step | None) -> Job:
    """Return the job, given its step if a wrapper split the batch."""
    if any(optimizer.host_bytes for trace in run.processes for optimizer in trace.optimizers):
        raise UnknownBound("the optimizer runs on the host, whose arithmetic is not estimated")
    return _data_parallel_job(run, split) if split else _rank_job(run, lead_process(run))


def _share(batch: float | None, gpus: int) -> float:
    """Return the largest chunk's fraction of the batch."""
    return math.ceil(batch / gpus) / batch if batch and batch >= gpus else 1 / gpus


def _data_parallel_job(run: Run, step: Step) -> Job:
    if not step.is_complete:
        raise UnknownBound("much of its measured time went on kernels that were not seen")
    batch = one_gpu.batch_size(step) or None

    def data_parallel(gpus: int, factor: float) -> Step:
        larger = step.with_batch(factor)
        if gpus == 1:
            return larger.on_one_gpu()
        shares = _share(batch, step.replicas), _share(batch and batch * factor, gpus)
        return replace(larger, stages=[_resplit(step, stage, gpus, *shares) for stage in larger.stages])

    def ddp(gpus: int, factor: float) -> Step:
        return step.with_batch(factor).under_ddp(gpus) if gpus > 1 else data_parallel(1, factor)

    held, spare = one_gpu.activation_bytes(step), one_gpu.spare_bytes(run, step)
    return Job(step, step.replicas, batch, {"dp": data_parallel, "ddp": ddp}, held, spare)


def _resplit(step: Step, stage: Stage, gpus: int, old: float, new: float) -> Stage:
    """Return a DataParallel stage on other GPUs, where the largest chunk's fraction goes from `old` to `new`."""
    work = stage.work
    if stage.phase in ("apply", *COPYING_PHASES):
        # One thread at a time does this work for every replica.
        work = work.scaled(gpus / step.replicas, "host")
    if stage.phase in WEIGHT_PHASES:
        size = max(stage.moved_bytes, 1)
        before, after = (step.links.collective("broadcast", size, count).link for count in (step.replicas, gpus))
        return stage._replace(work=work.scaled(after / before, "link"))
    if stage.phase in COPYING_PHASES:
        # Pinned chunks are uploaded side by side. All but the first chunk cross the link.
        work = work.scaled(1.0 if work.syncs else new / old, "host_copies")
        return stage._replace(work=work.scaled((1 - new) / (1 - old), "link"))
    # What the other GPUs ran shows how much of the stage is split. The rest stays on the first.
    times: dict[str, Any] = {}
    for name in BATCH_TIMES:
        own, whole = getattr(work, name), getattr(stage.unsplit, name)
        times[name] = max(0.0, own + (whole - own) * (new - old) / (1 - old))
    return stage._replace(work=replace(work, **times))


def _rank_job(run: Run, trace: Trace) -> Job:
    """Return a job that runs on one GPU, or under DDP."""
    spans = [span for spans in steady_steps(trace) for span in spans]
    ranks, size = _ranks_and_gradient_bytes(trace, spans)
    step = unsplit_step_of(run)
    if step is None:
        raise UnknownBound("its ops are not seen on real GPUs. `--backend simulated` estimates the speed-up")
    rows = _rows(trace, spans)

    def ddp(gpus: int, factor: float) -> Step:
        chunk = step.with_batch(factor * ranks / gpus)
        if ranks == 1:
            return chunk.reducing(size, gpus)
        (whole, before), (_, after) = step.all_reduce(size, ranks), chunk.all_reduce(size, gpus)
        # Under no_sync only some steps have an all-reduce.
        often = ((run.communication and run.communication.seconds) or 0.0) / whole
        return chunk.waiting_for_link(max(0.0, step.total().link + often * (after - before)) if gpus > 1 else 0.0)

    devices = [device for device in run.devices if device.peak_allocated_bytes]
    held = ranks * _activation_bytes(trace, spans[0].step)
    return Job(step, ranks, rows and rows * ranks, {"ddp": ddp}, held, min(map(one_gpu.spare_on, devices)))


def _ranks_and_gradient_bytes(trace: Trace, spans: list[Span]) -> tuple[int, int]:
    log = trace.collectives
    ranks = max((len(group.ranks) for group in log.groups), default=1) if log else 1
    updated = sum(sum(optimizer.parameter_sizes) for optimizer in trace.optimizers if not optimizer.delegates)
    size = min(trace.trainable_bytes, updated or trace.trainable_bytes)
    busy = {device for span in spans if span.phase == "backward" for device in span.work or ()}
    is_replicated = len(busy) <= 1
    if log and ranks > 1:
        issued = {index for span in spans for index in span.collectives}
        others = (
            x.bytes or 0 for x in log.collectives if x.index in issued and x.purpose not in ("gradients", "buffers")
        )
        steps = len({span.step for span in spans})
        reducing = {len(log.groups[x.group].ranks) for x in log.collectives if x.purpose == "gradients"}
        # Large collectives beside DDP's own mean that something is sharded.
        is_replicated &= reducing == {ranks} and sum(others) < steps * size / 4
    if not is_replicated or not size:
        raise UnknownBound("only steps on one GPU, under DataParallel and under plain DDP can be replayed")
    return ranks, size


def _rows(trace: Trace, spans: list[Span]) -> int | None:
    """Return the batch of the loader that the step fetches from, or else the rows of the model's first input."""
    sites = {span.site for span in spans if span.phase == "data"}
    loaded = (loader.batch_size for loader in trace.loaders if loader.site in sites)
    given = (shape.sizes[0] for x in spans if x.phase == "forward" for shape in (x.batch or [])[:1] if shape.sizes)
    return next(filter(None, itertools.chain(loaded, () if trace.has_time_first_layers else given)), None)


def _activation_bytes(trace: Trace, step: int) -> int:
    """Return the most that a step holds at once of what grows with the batch."""
    blocks = [x for x in trace.blocks if x.step == step and category_of(x) in _GROWS_WITH_THE_BATCH]
    changes = [(x.born, x.size) for x in blocks] + [(x.died, -x.size) for x in blocks if x.died is not None]
    return max(itertools.accumulate(size for _, size in sorted(changes)), default=0)
