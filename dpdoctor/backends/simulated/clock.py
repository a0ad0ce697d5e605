"""Estimated time: the host queues work, and each device does its queue in order."""

from __future__ import annotations

from collections import defaultdict

from dpdoctor.backends.base import Reading
from dpdoctor.hardware import costs


class Clock:
    def __init__(self) -> None:
        self.host = 0.0
        self._devices: dict[int, float] = defaultdict(float)

    def launch(self, device: int, seconds: float, in_backward: bool) -> None:
        if in_backward:
            # Each device has a backward thread of its own, and it needs no GIL.
            seconds = max(seconds, costs.BACKWARD_OP_SECONDS)
        else:
            self.host += costs.FORWARD_OP_SECONDS
        self._devices[device] = self.reached(device) + seconds

    def transfer(self, devices: list[int], seconds: float) -> None:
        """It starts once every device that takes part is ready."""
        done = max(map(self.reached, devices)) + seconds
        for device in devices:
            self._devices[device] = done

    def synchronise(self, device: int) -> None:
        self.host = self.reached(device)

    def reached(self, device: int) -> float:
        return max(self.host, self._devices[device])

    def read(self) -> Reading:
        return Reading(self.host, {device: self.reached(device) for device in list(self._devices)})
