"""Chooses which batch to try next, so that the largest that fits is found in a few runs.

A batch is nearly sure to fit while the reserved memory does, and cannot once the allocated memory does not.
Where between the two the limit lies depends on how much of its cache the allocator can release.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

# The answer is within this much of the limit, or within one sample per GPU.
_CLOSE_ENOUGH = 0.045
_MAX_JUMP = 256


class Fullness(NamedTuple):
    """Each GPU's peaks, as shares of its limit."""

    allocated: list[float]
    reserved: list[float]


@dataclass
class BatchSearch:
    """Tracks the batches that were tried, in samples per GPU, and proposes the next."""

    fitted: dict[int, Fullness] = field(default_factory=dict)
    failed: set[int] = field(default_factory=set)

    @property
    def best(self) -> int | None:
        return max(self.fitted, default=None)

    @property
    def unbounded(self) -> bool:
        """Return whether memory did not grow with the batch, so that the script may not be using it."""
        return len(self.fitted) >= 4 and not self.failed and self._full_at("allocated") is None

    def note(self, batch: int, fullness: Fullness | None) -> None:
        """Record a trial. `fullness` is None if the batch did not fit."""
        if fullness is None:
            self.failed.add(batch)
        else:
            self.fitted[batch] = fullness

    def next_batch(self) -> int | None:
        best = self.best
        if best is None:
            # Two first, since BatchNorm refuses one.
            return next((batch for batch in (2, 1) if batch not in self.failed), None)
        too_large = min((batch for batch in self.failed if batch > best), default=None)
        ceiling = self._full_at("allocated")
        bounds = [too_large - 1 if too_large else None, max(int(ceiling), best) if ceiling else None]
        highest = min(filter(None, bounds), default=None)
        # If this one fails, the search is over.
        just_above = int(best * (1 + _CLOSE_ENOUGH)) + 1
        if self.unbounded or (highest is not None and highest < just_above):
            return None
        if ceiling is None and highest is None:
            # Memory is at most proportional to the batch.
            jump = 0.9 / max(*self.fitted[best].reserved, 1e-6)
            return int(best * min(max(jump, 4 if len(self.fitted) > 1 else 2), _MAX_JUMP))
        assert highest is not None
        safe = min(self._full_at("reserved") or 0, highest, best * _MAX_JUMP)
        if too_large is None:
            # If this one fits, the search is over too.
            just_below = int(highest / (1 + _CLOSE_ENOUGH)) + 1
            guess = safe if safe > 1.1 * best and safe < just_below else min(just_below, best * _MAX_JUMP)
        else:
            # The limit is often where the reserved memory put it, so look there once before halving.
            at_reserved_limit = sum(max(fullness.reserved) > 0.93 for fullness in self.fitted.values()) == 1
            guess = just_above if at_reserved_limit and len(self.failed) == 1 else (best + highest + 1) // 2
        return min(max(int(guess), just_above), highest)

    def _full_at(self, memory: str) -> float | None:
        """Return the batch at which a GPU is full, extrapolated from the two largest that fitted."""
        if len(self.fitted) < 2:
            return None
        small, large = sorted(self.fitted)[-2:]
        pairs = zip(getattr(self.fitted[small], memory), getattr(self.fitted[large], memory), strict=True)
        return min((large + (1 - b) * (large - small) / (b - a) for a, b in pairs if b > a + 1e-4), default=None)
