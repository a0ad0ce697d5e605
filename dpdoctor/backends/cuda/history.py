"""Turns one device's allocator history into memory events. Needs no GPU, so recorded histories test it.

The history gives requested sizes. A block is larger by the allocator's rounding, and by the rest of the
free block it came from when that was too small to split off. Both follow from the addresses.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dpdoctor.backends.allocator_settings import AllocatorSettings
from dpdoctor.backends.base import Allocation, MemoryEvent, Release
from dpdoctor.compat.frames import first_user_site
from dpdoctor.record.basics import Site
from dpdoctor.units import MIB

Entry = Mapping[str, Any]

_RELEASES_A_SEGMENT = ("segment_free", "segment_unmap")


class History:
    def __init__(self, device: int, settings: AllocatorSettings | None = None) -> None:
        self._device = device
        self.settings = settings or AllocatorSettings()
        self._sizes: dict[int, int] = {}
        self._requested: dict[int, int] = {}
        self._segment_ends: dict[int, int] = {}
        # Where free space stops: at each block in use, and at each segment's end.
        self._walls: list[int] = []
        self._expandable = False
        self._moment = 0
        self._held = 0
        # The most that was held, leaving out cudnn.benchmark's trials; and whether there were any.
        self.peak = 0
        self.saw_trials = False

    def read(self, entries: Sequence[Entry], benchmarking: bool) -> list[MemoryEvent]:
        events: list[MemoryEvent] = []
        for index, entry in enumerate(entries):
            action, address = entry["action"], entry.get("addr", 0)
            self._moment = max(self._moment, entry.get("time_us", 0))
            if action == "alloc":
                size = self._occupy(address, entry["size"])
                is_scratch, cache_emptied = _classify_allocation(entries, index)
                if is_scratch and benchmarking and cache_emptied:
                    # cuDNN empties the cache after its trials.
                    self.saw_trials = True
                else:
                    role = "scratch" if is_scratch else None
                    events.append(self._allocate(address, size, entry["size"], _site(entry), role))
            elif action == "free_requested" and address in self._sizes:
                events.append(self._release(address))
            elif action == "free_completed":
                self._remove_wall(address)
            elif action == "segment_alloc":
                self._segment_ends[address] = address + entry["size"]
                bisect.insort(self._walls, address + entry["size"])
            elif action == "segment_free" and address in self._segment_ends:
                self._remove_wall(self._segment_ends.pop(address))
            elif action == "segment_map":
                self._expandable = True
        return events

    def reconcile(self, segments: Sequence[Entry]) -> list[MemoryEvent]:
        """Make up for entries that were lost, by comparing with what the allocator holds now."""
        blocks = dict(_blocks_in(segments))
        actual = {address: block for address, block in blocks.items() if block["state"] == "active_allocated"}
        self._segment_ends = {part["address"]: part["address"] + part["total_size"] for part in segments}
        self._walls = sorted([*self._segment_ends.values(), *blocks])
        events: list[MemoryEvent] = [self._release(gone) for gone in sorted(self._sizes.keys() - actual.keys())]
        for address in sorted(actual.keys() - self._sizes.keys()):
            block = actual[address]
            events.append(self._allocate(address, block["size"], block["requested_size"], _site(block), None))
        return events

    def catch_up(self, entries: Sequence[Entry], segments: Sequence[Entry]) -> dict[int, int]:
        """Match the blocks from before some skipped steps to the blocks of the same sizes that replaced them.

        Return the new address of each block that was replaced. One with no successor gets a negative address, so that
        another block may take its place before `reconcile` releases it.
        """
        blocks = ((address, block) for address, block in _blocks_in(segments) if block["state"] == "active_allocated")
        alive = {address: block["requested_size"] for address, block in blocks}
        for entry in reversed(entries):
            if entry["action"] == "alloc":
                alive.pop(entry["addr"], None)
            elif entry["action"] == "free_requested":
                alive[entry["addr"]] = entry["size"]
        successors: dict[int, list[int]] = defaultdict(list)
        for address, requested in sorted(alive.items() - self._requested.items(), reverse=True):
            successors[requested].append(address)
        replaced = sorted(self._requested.items() - alive.items())
        moves = {address: successors[size].pop() if successors[size] else ~address for address, size in replaced}
        self._sizes = {moves.get(address, address): size for address, size in self._sizes.items()}
        self._requested = {moves.get(address, address): size for address, size in self._requested.items()}
        self._walls = sorted([*self._segment_ends.values(), *self._sizes])
        return moves

    def _occupy(self, address: int, requested: int) -> int:
        size, oversize = self.settings.rounded(requested), self.settings.max_split_bytes
        place = bisect.bisect_right(self._walls, address)
        if size > MIB and not self._expandable and place < len(self._walls):
            room = self._walls[place] - address
            never_split = oversize is not None and size >= oversize
            size = room if room >= size and (room - size <= MIB or never_split) else size
        self._walls.insert(place, address)
        return size

    def _remove_wall(self, address: int) -> None:
        place = bisect.bisect_left(self._walls, address)
        if self._walls[place : place + 1] == [address]:
            del self._walls[place]

    def _allocate(self, address: int, size: int, requested: int, site: Site | None, role: str | None) -> Allocation:
        self._held += size - self._sizes.get(address, 0)
        self._sizes[address], self._requested[address] = size, requested
        self.peak = max(self.peak, self._held)
        return Allocation(self._moment, self._device, address, size, requested, site, None, role)

    def _release(self, address: int) -> Release:
        self._held -= self._sizes.pop(address)
        del self._requested[address]
        return Release(self._moment, self._device, address)


def settings_in(snapshot: Entry) -> AllocatorSettings:
    """Return those of the allocator's settings that decide a block's size."""
    given, defaults = snapshot.get("allocator_settings", {}), AllocatorSettings()
    max_split, divisions = given.get("max_split_size", -1), given.get("roundup_power2_divisions", {})
    return AllocatorSettings(
        max_split_bytes=max_split if max_split > 0 else None,
        roundup_divisions=tuple(divisions[size] for size in sorted(divisions, key=int)) or defaults.roundup_divisions,
    )


def _blocks_in(segments: Sequence[Entry]) -> Iterator[tuple[int, Entry]]:
    """Yield each block that is not free, with its address."""
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                yield address, block
            address += block["size"]


def _classify_allocation(entries: Sequence[Entry], index: int) -> tuple[bool, bool]:
    """Return whether a block is a kernel's scratch space, and whether the cache was emptied right after it.

    It is scratch space if it is the first block to be freed, with nothing allocated in between. Other threads' entries
    may come in between.
    """
    freed = False
    for later in map(entries.__getitem__, range(index + 1, len(entries))):
        action = later["action"]
        if action == "alloc" or (action == "free_requested" and not freed and later["addr"] != entries[index]["addr"]):
            break
        if freed and action in _RELEASES_A_SEGMENT:
            return True, True
        freed = freed or action == "free_requested"
    return freed, False


def _site(entry: Entry) -> Site | None:
    return first_user_site((frame["filename"], frame["line"]) for frame in entry.get("frames", ()))
