"""Estimates what copies and NCCL's collectives cost. docs/links.md describes the model and its errors."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from dpdoctor.errors import BadInput
from dpdoctor.hardware.gpus import GpuModel
from dpdoctor.record.calibration import Calibration
from dpdoctor.record.collectives import CollectiveKind
from dpdoctor.record.work import Work
from dpdoctor.units import MIB


@dataclass(frozen=True)
class Link:
    """What a link achieves, which is less than its rating."""

    name: str
    # One copy, one way.
    bytes_per_second: float
    latency_seconds: float
    # What each GPU sends while it also receives. nccl-tests calls this the bus bandwidth.
    ring_bytes_per_second: float
    # Each step of a ring.
    hop_seconds: float
    # A collective runs beside kernels if it has at most this many GPUs in a node. None is any number.
    overlaps_up_to: int | None = None


LINKS = {
    link.name: link
    for link in [
        # NCCL uses no peer access across host bridges, so a ring of more than two is taken to pass through the host.
        Link("pcie3", 12e9, 12e-6, 10e9, 2.5e-6, 2),
        Link("pcie4", 24e9, 10e-6, 20e9, 2.5e-6, 2),
        Link("pcie5", 48e9, 10e-6, 40e9, 2.5e-6, 2),
        # For a model whose own NVLink speed is not in the table.
        Link("nvlink", 240e9, 5e-6, 240e9, 1.9e-6),
    ]
}
# What each generation of PCIe gives GPUs that have no peer access.
THROUGH_HOST = {
    "pcie3": Link("pcie3 through the host", 9e9, 15e-6, 3.25e9, 2.5e-6, 1),
    "pcie4": Link("pcie4 through the host", 18e9, 15e-6, 6.5e9, 2.5e-6, 1),
    "pcie5": Link("pcie5 through the host", 36e9, 15e-6, 13e9, 2.5e-6, 1),
}
_NVLINK_EFFICIENCY = 0.8
_PAGEABLE_BYTES_PER_SECOND = 5.5e9

# In Gb/s. An SXM server has a network card for each GPU, as fast as its PCIe allows. Others have one for the node.
_CARD_GBITS = {"pcie3": 100, "pcie4": 200, "pcie5": 400}
_NODE_GBITS = 100
_NETWORK_EFFICIENCY = 0.9

# These latencies and the links' hops follow NCCL's own tuning model, in src/graph/tuning.cc.
_COLLECTIVE_SECONDS = 7e-6
_NETWORK_HOP_SECONDS = 8.5e-6
_TREE_EFFICIENCY = 0.92

# DDP's default.
_BUCKET_BYTES = 25 * MIB


def find_link(name: str) -> Link:
    try:
        return LINKS[re.sub(r"gen|\.0$|[\s_-]", "", name.lower())]
    except KeyError:
        raise BadInput(f"Unknown link {name!r}.", f"The links are {', '.join(LINKS)}.") from None


@dataclass(frozen=True)
class Links:
    """All that joins a job's GPUs to the host and to each other."""

    gpu: GpuModel
    link: Link
    # None if the job has one node.
    ranks_per_node: int | None = None
    # Of a whole node. None takes the default.
    network_gbits: float | None = None
    # As under NCCL_P2P_DISABLE=1, which changes collectives and not copies.
    nccl_p2p_disabled: bool = False
    # Its speeds replace the table's, unless the user has named another link.
    calibration: Calibration | None = None

    @property
    def _measured(self) -> Calibration | None:
        found = self.calibration
        return found if found and found.link == self.link.name and found.slowest_copy else None

    @property
    def has_peer_access(self) -> bool:
        if self._measured:
            return all(copy.peer_access is not False for copy in self._measured.copies)
        return self.gpu.peer_access or self.link.name not in THROUGH_HOST

    @property
    def crosses_host(self) -> bool:
        """Return whether collectives go through the host's memory, at a speed that was not measured on this machine."""
        return self.nccl_p2p_disabled or not (self.has_peer_access or self._measured)

    @property
    def node_gbits(self) -> float:
        cards = _CARD_GBITS[self.gpu.pcie] * (self.ranks_per_node or 1)
        return self.network_gbits or (cards if self.gpu.is_sxm else _NODE_GBITS)

    @property
    def nccl_link(self) -> Link:
        """Return the link that collectives take within a node."""
        return THROUGH_HOST.get(self._pcie.name, self._pcie) if self.nccl_p2p_disabled else self._peer_link

    @property
    def _peer_link(self) -> Link:
        link, measured = self._rated_link, self._measured
        if measured is None or measured.slowest_copy is None:
            return link
        ring = link.ring_bytes_per_second * measured.slowest_copy / link.bytes_per_second
        if measured.ring_bytes_per_second:
            ring = measured.ring_bytes_per_second / self._rings(link, measured.gpus)
        return replace(link, bytes_per_second=measured.slowest_copy, ring_bytes_per_second=ring)

    @property
    def _rated_link(self) -> Link:
        if self.link.name == "nvlink" and self.gpu.nvlink_gbs:
            speed = self.gpu.nvlink_gbs * 1e9 * _NVLINK_EFFICIENCY
            return replace(self.link, bytes_per_second=speed, ring_bytes_per_second=speed)
        return self.link if self.has_peer_access else THROUGH_HOST.get(self.link.name, self.link)

    @property
    def _pcie(self) -> Link:
        return LINKS[self.gpu.pcie] if self.link.name == "nvlink" else self.link

    def peer_copy(self, size: float) -> Work:
        link = self._peer_link
        return Work(link=size / link.bytes_per_second, fixed=link.latency_seconds)

    def host_copy(self, size: float, pinned: bool) -> Work:
        """Return the cost of a copy to or from the host, which crosses PCIe even where the GPUs have NVLink."""
        pcie = self._pcie
        speed = pcie.bytes_per_second if pinned else min(pcie.bytes_per_second, _PAGEABLE_BYTES_PER_SECOND)
        if self.calibration:
            speed = self.calibration.uploads.get("pinned" if pinned else "pageable", speed)
        return Work(ops=1, host_copies=size / speed, fixed=pcie.latency_seconds)

    def nodes_for(self, ranks: int) -> int:
        return math.ceil(ranks / (self.ranks_per_node or ranks))

    def overlaps(self, ranks: int, nodes: int | None = None) -> bool:
        """Return whether kernels keep their speed while a collective of these ranks runs."""
        return math.ceil(ranks / (nodes or self.nodes_for(ranks))) <= (self.nccl_link.overlaps_up_to or ranks)

    def collective(self, kind: CollectiveKind, size: float, ranks: int, nodes: int | None = None) -> Work:
        """Return the cost of a collective. `size` is the whole tensor's, with the parts of all ranks.

        `nodes` is how many the ranks lie on. By default they fill one node after another.
        """
        if ranks < 2:
            return Work()
        nodes = nodes or self.nodes_for(ranks)
        link, local = self.nccl_link, math.ceil(ranks / nodes)
        # A broadcast or a reduce flows one way along the ring, in pieces. In the others each GPU sends and receives.
        is_one_way = kind in ("broadcast", "reduce", "gather", "scatter")
        within = (link.bytes_per_second if is_one_way else link.ring_bytes_per_second) * self._rings(link, local)
        network = self._network_bytes_per_second(local) if nodes > 1 else math.inf
        speed = min(within if local > 1 else math.inf, network)

        turns = 2 if kind == "all_reduce" else 1
        latency = turns * ((ranks - nodes) * link.hop_seconds + (nodes - 1) * _NETWORK_HOP_SECONDS)
        sent = size if kind in ("broadcast", "reduce") else turns * size * (ranks - 1) / ranks
        seconds = latency + sent / speed
        if kind == "all_reduce" and nodes > 1:
            # A ring's latency grows with the nodes, so NCCL takes a tree where that is faster.
            depth = (local - 1) * link.hop_seconds + math.ceil(math.log2(nodes)) * _NETWORK_HOP_SECONDS
            seconds = min(seconds, 2 * depth + 2 * size / (speed * _TREE_EFFICIENCY))
        elif kind == "all_to_all":
            # Each pair sends directly, so all of a node's ranks share its network.
            crossing = size * local * (ranks - local) / ranks
            seconds = link.hop_seconds + max(size * (local - 1) / ranks / within, crossing / network)
        return Work(link=_COLLECTIVE_SECONDS + seconds)

    def gradient_all_reduce(self, size: float, ranks: int, backward_seconds: float) -> tuple[float, float]:
        """Return how long DDP's buckets take in all, and how much of that a backward pass of this length leaves."""
        buckets = max(1, math.ceil(size / _BUCKET_BYTES))
        each = self.collective("all_reduce", size / buckets, ranks).link
        # The first bucket waits for its gradients, and the last is sent when the pass is over.
        hidden = (buckets - 1) * min(each, backward_seconds / buckets) if self.overlaps(ranks) else 0.0
        return buckets * each, buckets * each - hidden

    def _rings(self, link: Link, ranks: int) -> int:
        """Return how many rings run side by side. Where NVLink has no switch, more GPUs bring more links in."""
        return max(1, min(self.gpu.nvlink_rings, ranks // 2)) if link.name == "nvlink" else 1

    def _network_bytes_per_second(self, local: int) -> float:
        """Return the share of a node's network that some of its ranks get while the others use theirs."""
        node = self.node_gbits * 1e9 / 8 * _NETWORK_EFFICIENCY
        return local * min(node / (self.ranks_per_node or local), self._pcie.bytes_per_second)
