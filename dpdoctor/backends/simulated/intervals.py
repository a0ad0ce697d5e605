"""The stretches of estimated time in which a stream or a link is busy."""

from __future__ import annotations

import bisect

# Work is never queued this many stretches before the latest.
_MAX_KEPT = 4096


class Intervals:
    def __init__(self) -> None:
        # In order, and apart from each other.
        self._starts: list[float] = []
        self._ends: list[float] = []

    def within(self, start: float, end: float) -> float:
        """Return how much of the time from `start` to `end` is covered."""
        if not self._ends or start >= self._ends[-1]:
            return 0.0
        places = range(bisect.bisect_right(self._ends, start), bisect.bisect_left(self._starts, end))
        return sum(min(end, self._ends[place]) - max(start, self._starts[place]) for place in places)

    def add(self, start: float, end: float) -> list[tuple[float, float]]:
        """Cover the time from `start` to `end`, and return the parts of it that were not covered."""
        if end <= start:
            return []
        first, last = bisect.bisect_left(self._ends, start), bisect.bisect_right(self._starts, end)
        starts, ends = self._starts[first:last], self._ends[first:last]
        self._starts[first:last], self._ends[first:last] = [min([start, *starts[:1]])], [max([end, *ends[-1:]])]
        if len(self._ends) > 2 * _MAX_KEPT:
            del self._starts[:_MAX_KEPT], self._ends[:_MAX_KEPT]
        return [gap for gap in zip([start, *ends], [*starts, end], strict=True) if gap[0] < gap[1]]
