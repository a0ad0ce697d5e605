"""The report's step, as stages that a what-if changes and replays. docs/speed-up.md describes the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dpdoctor.analysis.usage import Usage, is_trained
from dpdoctor.hardware import costs
from dpdoctor.hardware.errors import Factors, range_of
from dpdoctor.hardware.links import Links
from dpdoctor.record.trace import Call
from dpdoctor.record.work import BATCH_TIMES, GPU_TIMES, HOST_TIMES, Work

# These phases move weights. Any other that uses the link moves a part of the batch.
WEIGHT_PHASES = ("replicate", "reduce")
COPYING_PHASES = ("scatter", "gather", "gather-backward", *WEIGHT_PHASES)
# A rule's margins against false alarms. The constants come from a virtual machine with a slow host, and a GPU on which
# cuDNN has many plans to weigh, so a finding must hold on a much faster host too.
FAST_HOST = Factors(host=0.4, planning=0.3)
FAVOURABLE = FAST_HOST._replace(planning=0.0, links=0.8, kernels=1.5)


class Stage(NamedTuple):
    """One span of the step."""

    phase: str
    # Of the host and the busiest GPU.
    work: Work
    # What the same ops would cost on one GPU with no wrapper.
    unsplit: Work
    moved_bytes: int = 0
    # Its convolutions run under `cudnn.benchmark`.
    tunes: bool = False
    # What it sends over the link grows with the batch, as weights and their gradients do not.
    moves_the_batch: bool = False


@dataclass(frozen=True)
class Step:
    """A job's step. Unchanged, it takes exactly as long as the report's phases."""

    stages: Sequence[Stage]
    # The calls that split a batch. Empty unless it is a DataParallel job.
    calls: Sequence[tuple[Usage, Call]]
    costs: costs.CostModel
    links: Links
    # The wait for data, and time between steps that no op explains.
    idle_seconds: float
    # The report's time for each second of the replay.
    pace: float
    # False if much of a measured step went on kernels that were not seen.
    is_complete: bool
    # The part of `idle_seconds` that a DataLoader takes. It grows with the batch.
    loading_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return self.idle_seconds + self.busy_seconds

    @property
    def busy_seconds(self) -> float:
        """Replay the stages in a loop. The GPU can neither begin one before the host nor end it before."""
        host = gpu = start = 0.0
        # The first turn builds up the host's lead.
        for _ in range(2):
            start = gpu
            for work in (stage.work for stage in self.stages):
                gpu = max(max(gpu, host) + work.gpu_seconds, host + work.host_seconds)
                host = gpu if work.syncs else host + work.host_seconds
        return self.pace * (gpu - start)

    @property
    def lead(self) -> tuple[Usage, Call]:
        """The call that a finding about the whole job points at."""
        return max(self.calls, key=lambda pair: (is_trained(pair[1]), pair[0].weight_bytes))

    @property
    def replicas(self) -> int:
        return len(self.lead[1].devices)

    def calls_of(self, usage: Usage) -> int:
        return sum(other is usage for other, _ in self.calls)

    def total(self, *phases: str) -> Work:
        """Return the work of these phases, or of all, in the report's seconds."""
        works = (stage.work for stage in self.stages if not phases or stage.phase in phases)
        return sum(works, Work()).scaled(self.pace, *HOST_TIMES, *GPU_TIMES)

    def share_of_bytes(self, phase: str, size: float) -> float:
        """Return what part `size` is of all that this phase moves."""
        return min(1.0, size / max(1, sum(stage.moved_bytes for stage in self.stages if stage.phase == phase)))

    # What-ifs

    def changed(self, change: Callable[[Stage, Work], Work]) -> Step:
        """Return the step with a change that holds on any number of GPUs."""
        stages = [x._replace(work=change(x, x.work), unsplit=change(x, x.unsplit)) for x in self.stages]
        return replace(self, stages=stages)

    def under(self, factors: Factors) -> Step:
        def change(stage: Stage, work: Work) -> Work:
            # The host itself makes a copy that it waits for.
            work = work.scaled(factors.host if work.syncs else factors.links, "host_copies")
            work = work.scaled(factors.host, *HOST_TIMES, "cells")
            work = work.scaled(1.0 if stage.tunes else factors.planning, "planning")
            return work.scaled(factors.links, "link").scaled(factors.kernels, *BATCH_TIMES, "fixed")

        return self.changed(change)

    def untuned(self) -> Step:
        """Return the step with `cudnn.benchmark` off."""

        def change(stage: Stage, work: Work) -> Work:
            planning = min(work.planning, self.costs.host.planning(work.plans, tunes=False).planning)
            return replace(work, planning=planning) if stage.tunes else work

        step = self.changed(change)
        return replace(step, stages=[stage._replace(tunes=False) for stage in step.stages])

    def with_batch(self, factor: float) -> Step:
        def change(stage: Stage, work: Work) -> Work:
            return work.scaled(factor, *BATCH_TIMES, "host_copies", *["link"] * stage.moves_the_batch)

        loading = factor * self.loading_seconds
        idle = self.idle_seconds - self.loading_seconds + loading
        return replace(self.changed(change), idle_seconds=idle, loading_seconds=loading)

    def moving_less(self, phase: str, size: float) -> Step:
        kept = 1 - self.share_of_bytes(phase, size)
        return self.changed(lambda stage, work: work.scaled(kept if stage.phase == phase else 1.0, "link"))

    def followed_by(self, work: Work) -> Step:
        """Return the step with more work that one GPU would not have."""
        return replace(self, stages=[*self.stages, Stage("other", work, Work())])

    def on_one_gpu(self) -> Step:
        return replace(self, stages=[stage._replace(work=stage.unsplit) for stage in self.stages])

    def under_ddp(self, gpus: int | None = None) -> Step:
        """Return the step for the same batch in all, by default on as many GPUs."""
        gpus = gpus or self.replicas
        size = sum({usage.wrapper.id: usage.trainable_bytes for usage, call in self.calls if is_trained(call)}.values())
        return self.on_one_gpu().with_batch(1 / gpus).reducing(size, gpus)

    def reducing(self, size: int, gpus: int) -> Step:
        """Return a rank's step with DDP's all-reduce of this many bytes of gradients."""
        return self.waiting_for_link(self.all_reduce(size, gpus)[1])

    def all_reduce(self, size: int, gpus: int) -> tuple[float, float]:
        """Return the time of DDP's all-reduce, and the part of it that this step's backward pass does not hide."""
        backward = self.total("backward")
        return self.links.gradient_all_reduce(size, gpus, max(backward.host_seconds, backward.kernel_seconds))

    def waiting_for_link(self, seconds: float) -> Step:
        """Return the step with exposed communication that takes this many of the report's seconds."""
        own = self.total().link
        if seconds > own:
            return self.followed_by(Work(link=(seconds - own) / self.pace))
        return self.changed(lambda _, work: work.scaled(seconds / own, "link")) if own else self

    # Comparisons

    def saving(self, changed: Step) -> float:
        return max(0.0, self.seconds - changed.seconds)

    def gpu_time_saved(self, changed: Step) -> float:
        """Return the saving with no host to hide it. That a slow host does is another fault."""
        return self.total().gpu_seconds - changed.total().gpu_seconds

    def hides(self, changed: Step) -> bool:
        """Return whether the host's work hides much of the GPU time that a change saves."""
        return self.saving(changed) < 0.7 * self.gpu_time_saved(changed)

    def gain(self, changed: Step | None = None) -> float:
        """Return the speed-up over one GPU of this step, or of a change to it, leaving out the wait for data."""
        return self.on_one_gpu().busy_seconds / (changed or self).busy_seconds

    def gain_range(self, changed: Step | None = None, centre: float | None = None) -> list[float]:
        """Return the low and the high end of `gain`. `centre` replaces the gain itself."""
        changed, most = changed or self, float(self.replicas)
        if not self.is_complete and centre is None:
            return [1 / most, most]
        return gain_range(self.on_one_gpu(), changed, most, centre)

    def seconds_range(self, is_what_if: bool = False) -> tuple[float, float]:
        """Return the low and the high end of an estimated step."""
        low, high = range_of(
            lambda x: self.under(x).busy_seconds, self.costs.gpu.key, is_what_if, self.links.crosses_host
        )
        return self.idle_seconds + low, self.idle_seconds + high


def gain_range(before: Step, after: Step, most: float = math.inf, centre: float | None = None) -> list[float]:
    """Return the low and the high end of how much faster `after` is, leaving out the wait for data."""

    def gain(factors: Factors) -> float:
        return before.under(factors).busy_seconds / after.under(factors).busy_seconds

    own = before.busy_seconds / after.busy_seconds
    ends = range_of(gain, before.costs.gpu.key, is_what_if=True, through_host=after.links.crosses_host)
    low, high = (end * min(centre or own, most) / own for end in ends)
    return [low, min(high, most)]
