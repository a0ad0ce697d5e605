"""Estimated time: the host launches ops, and each GPU runs its queue in order."""

from __future__ import annotations

from collections import defaultdict

from dpdoctor.backends.base import Reading
from dpdoctor.hardware import costs
from dpdoctor.record.work import Work


class Clock:
    def __init__(self) -> None:
        self.host = 0.0
        # How many replica threads are alive. The simulator runs them in turn, but they are timed side by side.
        self.replicas = 0
        self._devices: dict[int, float] = defaultdict(float)
        # How far each GPU's own thread has got: a replica's, or the autograd engine's.
        self._threads: dict[int, float] = {}
        self._work: dict[int, Work] = defaultdict(Work)

    def launch(self, device: int, work: Work, in_backward: bool) -> None:
        if in_backward:
            if not self._threads:
                self.spend(device, costs.BACKWARD_START_SECONDS)
            host = work.host + work.ops * costs.BACKWARD_OP_SECONDS
            queued = self._threads[device] = self._thread(device) + host
        elif self.replicas:
            host = work.host + work.ops * costs.REPLICA_OP_SECONDS
            # An op waits at the GIL for one op of each other replica. Planning needs no GIL.
            queued = self._threads[device] = self._thread(device) + self.replicas * host + work.planning
        else:
            host = work.host + work.ops * costs.FORWARD_OP_SECONDS
            self.join()
            queued = self.host = self.host + host + work.planning
        self._devices[device] = max(self._devices[device], queued) + work.gpu_seconds
        self._work[device] += work
        self._work[device].host += host - work.host

    def spend(self, device: int, seconds: float) -> None:
        """Charge host time that launches no kernel."""
        self.host = (self.host if self.replicas else self._slowest_thread()) + seconds
        self._work[device].host += seconds

    def join(self) -> None:
        """Make the host wait for the GPUs' threads."""
        self.host, self.replicas = self._slowest_thread(), 0
        self._threads.clear()

    def transfer(self, devices: list[int], work: Work) -> None:
        """Charge a copy between GPUs. It starts once every one that takes part is ready."""
        done = max(map(self.reached, devices)) + work.gpu_seconds
        for device in devices:
            self._devices[device] = done
            self._work[device] += work

    def synchronise(self, device: int) -> None:
        if self.replicas or device in self._threads:
            self._threads[device] = self.reached(device)
        else:
            self.host = self.reached(device)
        self._work[device].syncs += 1

    def reached(self, device: int) -> float:
        return max(self._thread(device), self._devices[device])

    def read(self) -> Reading:
        """Return the time, and the work since the previous reading."""
        work, self._work = dict(self._work), defaultdict(Work)
        return Reading(self.host, {device: self.reached(device) for device in list(self._devices)}, work)

    def _thread(self, device: int) -> float:
        return max(self.host, self._threads.get(device, 0.0))

    def _slowest_thread(self) -> float:
        return max([self.host, *self._threads.values()])
