"""Replays the move from DataParallel to DDP, to see what each part of it would save."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from dpdoctor.analysis.memory.optimizers import is_optimizers, largest_shard, optimizer_scaled, with_most_state
from dpdoctor.analysis.timeline import NEVER, Blocks, Change, Timeline, freed_by, joined, scaled
from dpdoctor.analysis.usage import Usage, is_trained
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Optimizer
from dpdoctor.strategies.dp.memory.inputs import inputs_from_host
from dpdoctor.strategies.dp.memory.loss import loss_inside

BUCKET_VIEW = "gradient_as_bucket_view"
ZERO = "ZeroRedundancyOptimizer"
# Of the highest peak. A smaller gain is not worth the time that replaying the whole port takes.
_NEGLIGIBLE = 0.02


@dataclass(eq=False)
class Port:
    """The job's trained wrappers, the largest first, and the optimizer with the most state."""

    usages: list[Usage]
    optimizer: Optimizer | None

    @property
    def usage(self) -> Usage:
        return self.usages[0]

    @cached_property
    def plain(self) -> Change:
        return as_ddp(self.usages)

    @cached_property
    def settled(self) -> Change:
        return as_ddp(self.usages, settled=True)

    def sharded(self, blocks: Blocks, times: int = 1) -> Blocks:
        """Return the blocks under ZeRO, with the state shared among `times` as many ranks as there are replicas."""
        share = largest_shard(self.optimizer, times * self.usage.replicas)
        return self.plain(optimizer_scaled(self.usage, share)(blocks))

    def gain_of_sharding(self, timeline: Timeline) -> int:
        """Return what ZeRO adds to the saving. DDP also splits the loss and the inputs, which other rules report."""
        if (
            self.optimizer is None
            or timeline.saving(optimizer_scaled(self.usage, 0)) < _NEGLIGIBLE * timeline.run.highest_peak
        ):
            return 0
        saving = timeline.saving(self.sharded)
        return min(saving, saving - timeline.saving(self.plain))

    def gain_of_buckets(self, timeline: Timeline, settled: bool = False) -> int:
        def without_second_copy(blocks: Blocks) -> Blocks:
            return blocks[~(self.usage.rows(blocks) & (blocks["phase"] == "reduce"))]

        most = timeline.saving(without_second_copy)
        if most < _NEGLIGIBLE * timeline.run.highest_peak:
            return 0
        return min(most, timeline.saving(self.settled if settled else self.plain))


def port_of(usages: Sequence[Usage]) -> Port | None:
    trained = sorted((u for u in usages if is_trained(u.typical)), key=lambda usage: -usage.trainable_bytes)
    if not trained:
        return None
    lead = trained[0]
    return Port([usage for usage in trained if usage.process == lead.process], with_most_state(lead.trace))


def as_ddp(all_usages: Sequence[Usage], settled: bool = False) -> Change:
    """Return the change to DDP with `gradient_as_bucket_view`: each rank does the first GPU's work on its chunk.

    `settled` leaves out the second set of buckets that only the second step has.
    """
    first = all_usages[0]
    # With two tensors of state for each parameter, as Adam has, the first step is slow enough for NCCL to free them.
    optimizer = with_most_state(first.trace)
    settled = settled or (optimizer is not None and optimizer.state_bytes > 1.5 * sum(optimizer.parameter_sizes))

    def change(blocks: Blocks) -> Blocks:
        for usage in all_usages:
            blocks = inputs_from_host(usage)(loss_inside(usage)(blocks))
        rank = blocks[
            first.rows(blocks, first.source_device) & ~blocks["phase"].isin(["replicate", "reduce", "gather"])
        ]
        rank = moved_into_buckets(rank, rank["category"] == "replica-gradient")
        buckets = sum(usage.trainable_bytes for usage in all_usages)
        bucket = rank.iloc[:1].assign(size=float(buckets), born=0.0, died=NEVER, category="ddp-bucket", call=-1)
        # NCCL holds the first step's bucket until the second step's gradients begin to arrive.
        second = rank[rank["step"] == min(2, rank["step"].max())]
        start = second.loc[second["phase"] == "apply", "born"].min()
        end = second.loc[second["category"] == "replica-gradient", "born"].min() + 0.5
        rank = joined(rank, bucket, *([] if settled else [bucket.assign(born=start, died=end)]))
        devices = first.typical.devices
        others = blocks[~(first.rows(blocks) & blocks["device"].isin(devices))]
        return joined(others, *(rank.assign(device=device) for device in devices))

    return change


def moved_into_buckets(blocks: Blocks, gradients: pd.Series[bool]) -> Blocks:
    """Free each gradient just after it is made, as `gradient_as_bucket_view` does once it is in its bucket."""
    return freed_by(blocks, gradients, blocks["born"] + 1.5)


def peaks_with_options(run: Run) -> dict[str, int]:
    """Return the highest peak of a DDP run with each option that saves memory, and with both."""
    timeline = Timeline(run)
    shard = largest_shard(with_most_state(run.processes[0]), len(run.processes))

    def bucket_view(blocks: Blocks) -> Blocks:
        return moved_into_buckets(blocks, (blocks["category"] == "gradient") & (blocks["phase"] == "backward"))

    def zero(blocks: Blocks) -> Blocks:
        return scaled(blocks, is_optimizers(blocks), shard)

    options = {BUCKET_VIEW: [bucket_view], ZERO: [zero], "both": [zero, bucket_view]}
    return {option: max(timeline.peaks(*changes)) for option, changes in options.items()}
