"""For a back end whose memory events are costly to fetch: a step that repeats the one before need not be."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

# From a block's device and old address to its new address.
Readdressing = dict[tuple[int, int], int]


@runtime_checkable
class SkipsRepeats(Protocol):
    def usage_since_resuming(self) -> object:
        """Equal for two stretches that allocated the same, left the same held, and reached no new peak."""

    def skip(self) -> None:
        """Drop the memory events since the previous drain."""

    def readdressing(self) -> Readdressing:
        """After a drain: where the skipped steps had left the blocks that were alive before them."""
