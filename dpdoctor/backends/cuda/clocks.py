"""Tells when each GPU reached a point, with CUDA events, and without making the host wait."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from dpdoctor.backends.base import Reading


class Marks(NamedTuple):
    host: float
    events: dict[int, torch.cuda.Event]
    # For each device, an event whose time on the host's clock is known.
    origins: dict[int, tuple[torch.cuda.Event, float]]


class Clocks:
    """Records CUDA events. It reuses events and stream objects, since making one costs more than recording it."""

    def __init__(self) -> None:
        self._origins: dict[int, tuple[torch.cuda.Event, float]] = {}
        self._streams: dict[tuple[int, int], torch.cuda.Stream] = {}
        self._events: dict[int, list[torch.cuda.Event]] = defaultdict(list)
        self._used = 0

    def restart(self, devices: Iterable[int], stretches_ahead: int, at_least: int = 0) -> None:
        """Discard the earlier marks, and make enough events for `stretches_ahead` recordings like the last one."""
        wanted = max(stretches_ahead * self._used, at_least) + 1
        self._used = 0
        self._origins = {}
        for device in devices:
            while len(self._events[device]) < wanted:
                self._record(device, len(self._events[device]))
            self._stream(device).synchronize()
            origin = self._record(device, 0)
            origin.synchronize()
            self._origins[device] = origin, time.perf_counter()

    def mark(self) -> Marks:
        if not self._origins or torch.cuda.is_current_stream_capturing():
            return self.host_only()
        self._used += 1
        events = {device: self._record(device, self._used) for device in self._origins}
        return Marks(time.perf_counter(), events, self._origins)

    def host_only(self) -> Marks:
        return Marks(time.perf_counter(), {}, {})

    @staticmethod
    def read(marks: Marks) -> Reading:
        reached = {}
        for device, event in marks.events.items():
            event.synchronize()
            origin, origin_seconds = marks.origins[device]
            reached[device] = origin_seconds + origin.elapsed_time(event) / 1000
        return Reading(marks.host, reached)

    def _stream(self, device: int) -> torch.cuda.Stream:
        key = device, torch._C._cuda_getCurrentRawStream(device)
        if key not in self._streams:
            self._streams[key] = torch.cuda.current_stream(device)
        return self._streams[key]

    def _record(self, device: int, place: int) -> torch.cuda.Event:
        events = self._events[device]
        while len(events) <= place:
            events.append(torch.cuda.Event(enable_timing=True))
        events[place].record(self._stream(device))
        return events[place]
