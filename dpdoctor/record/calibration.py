"""Describes what `dpdoctor calibrate` measured. The times are raw, so a file outlives a refit of the cost model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

from dpdoctor.record.constraints import speed, within

CALIBRATION_FORMAT = 1


@dataclass
class PeerCopy:
    """A known pattern, copied from one GPU to another."""

    source: int
    target: int
    # `wrong` arrived with other values, and `failed` raised an error or ended the process.
    outcome: Literal["ok", "wrong", "hung", "failed", "untried"]
    peer_access: bool | None = None
    bytes_per_second: Annotated[float, speed()] | None = None
    message: str = ""

    @property
    def is_broken(self) -> bool:
        return self.outcome not in ("ok", "untried")


@dataclass
class Calibration:
    calibration_format: int
    gpu_name: str
    # The nearest model in the table, and the link between the GPUs.
    gpu_model: str
    link: str
    gpus: Annotated[int, within(ge=1)]
    torch: str
    # Several devices are one physical GPU, so their copies say nothing about a link.
    shares_one_gpu: bool = False
    # By the names in `hardware/probes.py`.
    kernels: dict[str, Annotated[float, within(ge=1e-8, le=1e3)]] = field(default_factory=dict)
    # The `forward`, `backward` and `update` of `calibration/network.py`, and the `plan` of one convolution.
    host: dict[str, Annotated[float, within(ge=1e-8, le=1e3)]] = field(default_factory=dict)
    # From `pinned` and from `pageable` memory.
    uploads: dict[str, Annotated[float, speed()]] = field(default_factory=dict)
    copies: list[PeerCopy] = field(default_factory=list)
    # NCCL's bus bandwidth in an all-reduce over all the GPUs, or why there is none.
    ring_bytes_per_second: Annotated[float, speed()] | None = None
    ring_problem: str | None = None

    @property
    def is_broken(self) -> bool:
        return self.ring_problem is not None or any(copy.is_broken for copy in self.copies)

    @property
    def slowest_copy(self) -> float | None:
        """Return the speed of the slowest pair, which a step waits for, or None if no link was measured."""
        speeds = [copy.bytes_per_second for copy in self.copies if copy.bytes_per_second]
        return None if self.shares_one_gpu else min(speeds, default=None)
