"""Describes what DDP's hooks record."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Feed:
    """The batches of one loader that a DistributedDataParallel rank trained on."""

    # A place in `Trace.loaders`.
    loader: int
    sampler: str
    # Checksums of the first few, by their place among the rank's training passes.
    checksums: dict[int, int] = field(default_factory=dict)
    # Epochs that a shuffling DistributedSampler began with the seed of the epoch before.
    repeated_epochs: int = 0


@dataclass
class RankObservations:
    feeds: list[Feed] = field(default_factory=list)
