"""Describes physical GPUs, as NVML shows them from outside the script."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from dpdoctor.units import GIB

# More than a desktop's windows take. It marks a GPU as busy where NVML lists no processes.
_BUSY_BYTES = 3 * GIB // 2


@dataclass(frozen=True)
class PhysicalGpu:
    """A GPU, or a MIG instance of one."""

    uuid: str
    name: str
    capability: tuple[int, int] | None
    # As CUDA sees it: without the driver's own reserve.
    total_bytes: int | None
    free_bytes: int | None
    used_bytes: int | None
    # Compute processes on it.
    jobs: int
    # Whether NVLink joins it to each other GPU, by UUID, where NVML can tell.
    nvlinks: dict[str, bool] = field(default_factory=dict)

    @property
    def is_busy(self) -> bool:
        return self.jobs > 0 or (self.used_bytes or 0) > _BUSY_BYTES

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")


def bare_uuid(uuid: str) -> str:
    """Return a UUID without its prefix: CUDA does not say whether a UUID is a GPU's or a MIG instance's."""
    return uuid.removeprefix("GPU-").removeprefix("MIG-")


class NvmlSample(NamedTuple):
    time: float
    used_bytes: int
    other_programs_bytes: int | None


@dataclass
class NvmlUsage:
    used_before_bytes: int
    peak: NvmlSample
    # Only the samples that differ from the one before.
    changes: deque[NvmlSample]

    def add(self, sample: NvmlSample) -> None:
        if sample[1:] != self.changes[-1][1:]:
            self.changes.append(sample)
        if sample.used_bytes > self.peak.used_bytes:
            self.peak = sample

    def at(self, time: float) -> NvmlSample:
        return next((sample for sample in reversed(self.changes) if sample.time <= time), self.changes[0])

    def others_in(self, sample: NvmlSample) -> int:
        """Return other programs' bytes. Where NVML cannot tell processes apart, that is the use before the run."""
        known = sample.other_programs_bytes
        return min(self.used_before_bytes, sample.used_bytes) if known is None else known
