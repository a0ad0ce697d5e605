"""Estimated time: the host launches ops, and each stream of each GPU runs its queue in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from dpdoctor.backends.base import Reading
from dpdoctor.backends.simulated.intervals import Intervals
from dpdoctor.hardware.host import HostCosts, measured_host
from dpdoctor.hardware.kernels import Family
from dpdoctor.record.work import Work

# The host blocks when it is about this many kernels ahead of the GPU.
_MAX_LAUNCHES_AHEAD = 1024


@dataclass(eq=False, slots=True)
class Queue:
    """A stream's work. Launches are numbered across all streams."""

    end: float = 0.0
    last_launch: int = 0
    # For each other stream that it has waited for, the last launch there that it runs after.
    follows: dict[Queue, int] = field(default_factory=dict)
    kernels: Intervals = field(default_factory=Intervals)


class Mark(NamedTuple):
    """A place in a stream: the estimated time at which it is reached, and the launches that are surely done by then."""

    seconds: float
    launches: dict[Queue, int]


class Clock:
    def __init__(self, current_stream: Callable[[int], int] = lambda device: 0, costs: HostCosts | None = None) -> None:
        self._costs = costs or measured_host()
        self.host = 0.0
        # How many replica threads are alive. The simulator runs them in turn, but they are timed side by side.
        self.replicas = 0
        self._current_stream = current_stream
        self._queues: dict[int, dict[int, Queue]] = defaultdict(lambda: defaultdict(Queue))
        # How far each GPU's own thread has got: a replica's, or the autograd engine's.
        self._threads: dict[int, float] = {}
        self._work: dict[int, Work] = defaultdict(Work)
        self._launches = 0
        # The last launch of each stream that the host has waited for.
        self._awaited: dict[Queue, int] = {}
        # By device: when any kernel runs, and when any copy between GPUs or any collective does.
        self._computing: dict[int, Intervals] = defaultdict(Intervals)
        self._communicating: dict[int, Intervals] = defaultdict(Intervals)

    def launch(self, device: int, work: Work, in_backward: bool, family: Family = "other") -> None:
        host = work.host + work.ops * self._costs.thread(in_backward)[family]
        if in_backward:
            if not self._threads:
                self.spend(device, self._costs.backward["start"])
            queued = self._thread(device) + host + work.planning
        elif self.replicas:
            # An op waits at the GIL for one op of each other replica. cuDNN needs no GIL to plan or to launch cells.
            queued = self._thread(device) + self.replicas * host + work.planning
        else:
            self.join()
            queued = self.host + host + work.planning
        if in_backward or self.replicas:
            self._threads[device] = queued + work.cells
        else:
            self.host = queued + work.cells
        self._run(device, queued, work)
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
            self._extend(self._queue(device), done)
            self._work[device] += work
            self._communicate(device, done - work.link, done)

    def collective(self, device: int, stream: int, work: Work, overlaps: bool) -> Mark:
        """Run a collective on its group's own stream, after the current one's work. Return where it ends.

        Unless it `overlaps`, it also takes its turn among the default stream's kernels.
        """
        queues = [self._queue(device, stream), *([] if overlaps else [self._queue(device, 0)])]
        start = max(self.reached(device), *(queue.end for queue in queues))
        for queue in queues:
            queue.end = start + work.link
        self._work[device] += work
        self._communicate(device, start, start + work.link)
        return Mark(start + work.link, {})

    def follow(self, device: int, mark: Mark) -> None:
        """Make the current stream wait for a collective. That is no launch, and says nothing of what is surely done."""
        queue = self._queue(device)
        queue.end = max(queue.end, mark.seconds)

    def mark(self, device: int, stream: int | None = None) -> Mark:
        """Return the place that the stream has been given work up to, as recording an event does."""
        queue = self._queue(device, stream)
        return Mark(max(self._thread(device), queue.end), {**queue.follows, queue: queue.last_launch})

    def hold_back(self, device: int, stream: int, mark: Mark) -> None:
        """Make a stream's later work wait for the mark."""
        queue = self._queue(device, stream)
        _merge(queue.follows, mark.launches)
        self._extend(queue, max(queue.end, mark.seconds))

    def wait_for(self, device: int, mark: Mark) -> None:
        """Make the host wait for the mark."""
        _merge(self._awaited, mark.launches)
        if self.replicas or device in self._threads:
            self._threads[device] = max(self._thread(device), mark.seconds)
        else:
            self.host = max(self.host, mark.seconds)

    def synchronise(self, device: int, stream: int | None = None) -> None:
        """Make the host wait for a stream, by default the current one."""
        self.wait_for(device, self.mark(device, stream))
        self._work[device].syncs += 1

    def synchronise_device(self, device: int) -> None:
        for stream in list(self._queues[device]):
            self.wait_for(device, self.mark(device, stream))
        self.synchronise(device)

    def last_launch(self, device: int, stream: int) -> tuple[Queue, int]:
        queue = self._queue(device, stream)
        return queue, queue.last_launch

    def is_surely_done(self, queue: Queue, launch: int) -> bool:
        """Return whether a launch has run, however slow the GPU is."""
        return launch <= max(self._awaited.get(queue, 0), self._launches - _MAX_LAUNCHES_AHEAD)

    def read(self) -> Reading:
        """Return the time, and the work since the previous reading."""
        work, self._work = dict(self._work), defaultdict(Work)
        return Reading(self.host, {device: self.reached(device) for device in list(self._queues)}, work)

    def reached(self, device: int) -> float:
        """Return when the device's current stream ends, which is where a real run's timing events are recorded."""
        return max(self._thread(device), self._queue(device).end)

    def _queue(self, device: int, stream: int | None = None) -> Queue:
        return self._queues[device][self._current_stream(device) if stream is None else stream]

    def _run(self, device: int, queued: float, work: Work) -> None:
        """Put a kernel or a copy on the current stream."""
        queue = self._queue(device)
        start = max(queue.end, queued)
        end = start + work.kernel_seconds
        for other in self._queues[device].values():
            # Kernels on two streams share the GPU, so only copies and collectives overlap for free.
            if other is not queue and other.end > start and (shared := other.kernels.within(start, end)):
                self._compute(device, other, other.end, other.end + shared)
                other.end += shared
        self._compute(device, queue, start, end)
        self._extend(queue, start + work.gpu_seconds)

    def _compute(self, device: int, queue: Queue, start: float, end: float) -> None:
        queue.kernels.add(start, end)
        for gap in self._computing[device].add(start, end):
            self._work[device].hidden += self._communicating[device].within(*gap)

    def _communicate(self, device: int, start: float, end: float) -> None:
        gaps = self._communicating[device].add(start, end)
        exposed = sum(last - first - self._computing[device].within(first, last) for first, last in gaps)
        self._work[device].hidden += max(0.0, end - start - exposed)

    def _extend(self, queue: Queue, end: float) -> None:
        self._launches += 1
        queue.end, queue.last_launch = end, self._launches

    def _thread(self, device: int) -> float:
        return max(self.host, self._threads.get(device, 0.0))

    def _slowest_thread(self) -> float:
        return max([self.host, *self._threads.values()])


def _merge(launches: dict[Queue, int], others: dict[Queue, int]) -> None:
    for queue, launch in others.items():
        if launch > launches.get(queue, 0):
            launches[queue] = launch
