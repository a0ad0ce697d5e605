"""Estimated time: the host queues work, and each device does its queue in order."""

from __future__ import annotations

from collections import defaultdict

from dpdoctor.backends.base import Reading
from dpdoctor.hardware import costs


class Clock:
    def __init__(self) -> None:
        self.host = 0.0
        self._devices: dict[int, float] = defaultdict(float)
        # Each device has a backward thread of its own, and it needs no GIL. Empty between passes.
        self._backward_threads: dict[int, float] = {}

    def launch(self, device: int, seconds: float, in_backward: bool, tensors: int = 0) -> None:
        listing = costs.LISTED_TENSOR_SECONDS * tensors
        if in_backward:
            free = self._backward_threads.get(device, self.host + costs.BACKWARD_START_SECONDS)
            queued = self._backward_threads[device] = max(free, self.host) + costs.BACKWARD_OP_SECONDS + listing
        else:
            # `backward()` returned only once its threads had queued everything.
            queued = self.host = max([self.host, *self._backward_threads.values()]) + costs.FORWARD_OP_SECONDS + listing
            self._backward_threads.clear()
        self._devices[device] = max(self._devices[device], queued) + seconds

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
