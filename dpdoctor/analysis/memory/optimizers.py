"""Measures the optimizers' state, and replays the timeline with less of it."""

from __future__ import annotations

import heapq

import pandas as pd

from dpdoctor.analysis.timeline import Blocks, Change, scaled
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.run import died_of_memory
from dpdoctor.record.trace import Optimizer, Trace


def state_bytes(trace: Trace) -> int:
    """Return the optimizers' state; for one that has not stepped yet, the least that its kind keeps."""
    return sum(
        found.state_bytes if found.steps else sum(found.parameter_sizes) * (2 if "Adam" in found.type else 0)
        for found in trace.optimizers
        if found.steps or died_of_memory(trace)
    )


def stateful(trace: Trace) -> list[Optimizer]:
    return [optimizer for optimizer in trace.optimizers if optimizer.state_bytes]


def with_most_state(trace: Trace) -> Optimizer | None:
    return max(stateful(trace), key=lambda optimizer: optimizer.state_bytes, default=None)


def is_optimizers(blocks: Blocks) -> pd.Series[bool]:
    return blocks["category"].isin(["optimizer-state", "optimizer-temporary"])


def optimizer_scaled(usage: Usage, factor: float) -> Change:
    return lambda blocks: scaled(blocks, usage.rows(blocks) & is_optimizers(blocks), factor)


def largest_shard(optimizer: Optimizer | None, ranks: int) -> float:
    """Return the largest rank's share of the state. ZeRO gives parameters, largest first, to the emptiest rank."""
    if optimizer is None:
        return 1.0
    loads = [0] * ranks
    for size in sorted(optimizer.parameter_sizes, reverse=True):
        heapq.heapreplace(loads, loads[0] + size)
    return max(loads) / max(sum(loads), 1)
