"""What the probe needs from a back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from dpdoctor.record.basics import Shape, Site
from dpdoctor.record.trace import Trace
from dpdoctor.record.work import Work


class Allocation(NamedTuple):
    moment: int
    device: int
    address: int
    size: int
    requested: int
    site: Site | None = None
    shape: Shape | None = None
    role: str | None = None


class Release(NamedTuple):
    moment: int
    device: int
    address: int


class Recognition(NamedTuple):
    """The block at this address turned out to have this role."""

    moment: int
    device: int
    address: int
    role: str


MemoryEvent = Allocation | Release | Recognition


class Stamp(NamedTuple):
    """A point in the run. Only the back end that made it can read `clocks`."""

    moment: int
    clocks: Any


class Reading(NamedTuple):
    """When the host, and each device's queue of work, reached a stamp. Seconds on one clock."""

    host: float
    devices: dict[int, float]
    # What each device's ops cost since the previous stamp, if the backend sees ops.
    work: dict[int, Work] | None = None


class Backend(Protocol):
    @property
    def started(self) -> bool:
        """Whether the script has started CUDA."""

    def moment(self) -> int:
        """A number that places this instant among the memory events."""

    def stamp(self) -> Stamp:
        """Note the time on the host and on each device, without waiting for either."""

    def read(self, stamps: Sequence[Stamp]) -> list[Reading]:
        """May wait for the devices."""

    def waited(self, seconds: float) -> None:
        """The host spent this much real time away from the GPUs, on loading data."""

    def drain(self, last: bool) -> list[MemoryEvent]:
        """The memory events since the previous call, in order on each device."""

    def resume(self, with_stacks: bool) -> None:
        """Begin the next stretch of recording."""

    def describe(self, trace: Trace) -> None:
        """Fill in the GPUs and whatever else only the back end knows."""
