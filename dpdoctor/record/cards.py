"""Physical cards, as NVML shows them from outside the script."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    capability: tuple[int, int] | None
    total_bytes: int | None
    free_bytes: int | None
    used_bytes: int | None
    # Compute processes on it.
    jobs: int


class CardSample(NamedTuple):
    time: float
    used_bytes: int
    other_programs_bytes: int | None


@dataclass
class CardUsage:
    used_before_bytes: int
    peak: CardSample
    # Only the samples that differ from the one before.
    changes: deque[CardSample]

    def add(self, sample: CardSample) -> None:
        if sample[1:] != self.changes[-1][1:]:
            self.changes.append(sample)
        if sample.used_bytes > self.peak.used_bytes:
            self.peak = sample

    def at(self, time: float) -> CardSample:
        return next((sample for sample in reversed(self.changes) if sample.time <= time), self.changes[0])

    def others_in(self, sample: CardSample) -> int:
        """Where NVML cannot tell processes apart, what was in use before the run stands in."""
        known = sample.other_programs_bytes
        return min(self.used_before_bytes, sample.used_bytes) if known is None else known
