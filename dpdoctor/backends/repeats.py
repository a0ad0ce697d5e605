"""The interface of a backend that can skip a repeated step, because its memory events are costly to fetch."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

# From a block's device and old address to its new address.
Readdressing = dict[tuple[int, int], int]


@runtime_checkable
class SkipsRepeats(Protocol):
    def usage_since_resuming(self) -> object:
        """Return a value that is equal for two steps that allocate and keep the same, and reach no new peak."""

    def skip(self) -> None:
        """Drop the memory events since the previous drain."""

    def pause(self, stamps: int) -> None:
        """Stop recording after a drain and a resume, and prepare that many stamps."""

    def end_pause(self) -> None:
        """Record again. The next drain begins with what the pause changed."""

    def readdressing(self) -> Readdressing:
        """Return, after a drain, the new addresses of the blocks that were alive before the skipped steps."""
