"""Estimates what copies between GPUs, and to and from the host, cost."""

from __future__ import annotations

import re
from dataclasses import dataclass

from dpdoctor.errors import BadInput
from dpdoctor.hardware.gpus import GpuModel
from dpdoctor.record.work import Work


@dataclass(frozen=True)
class Link:
    name: str
    # One way, as copies achieve it: about four fifths of the rated speed.
    bytes_per_second: float
    latency_seconds: float


LINKS = {
    link.name: link
    for link in [
        Link("pcie3", 12e9, 12e-6),
        Link("pcie4", 24e9, 10e-6),
        Link("pcie5", 48e9, 10e-6),
        # For a model whose own NVLink speed is not in the table.
        Link("nvlink", 240e9, 5e-6),
    ]
}

_LINK_EFFICIENCY = 0.8
_PAGEABLE_BYTES_PER_SECOND = 4.3e9


def find_link(name: str) -> Link:
    try:
        return LINKS[re.sub(r"gen|\.0$|[\s_-]", "", name.lower())]
    except KeyError:
        raise BadInput(f"Unknown link {name!r}.", f"The links are {', '.join(LINKS)}.") from None


@dataclass(frozen=True)
class Links:
    gpu: GpuModel
    link: Link

    def peer_copy(self, size: float) -> Work:
        rated_gbs = self.gpu.nvlink_gbs if self.link.name == "nvlink" else None
        speed = rated_gbs * 1e9 * _LINK_EFFICIENCY if rated_gbs else self.link.bytes_per_second
        return Work(link=size / speed, fixed=self.link.latency_seconds)

    def host_copy(self, size: float, pinned: bool) -> Work:
        """Return the cost of a copy to or from the host, which crosses PCIe even where the GPUs have NVLink."""
        pcie = LINKS[self.gpu.pcie] if self.link.name == "nvlink" else self.link
        speed = pcie.bytes_per_second if pinned else min(pcie.bytes_per_second, _PAGEABLE_BYTES_PER_SECOND)
        return Work(ops=1, host_copies=size / speed, fixed=pcie.latency_seconds)
