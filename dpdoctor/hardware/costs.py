"""The cost model: how long transfers, kernels and Python take. Every result is an estimate."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from dpdoctor.errors import BadInput
from dpdoctor.hardware.gpus import GpuModel

Precision = Literal["float32", "tf32", "half"]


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

# Host time, as measured by tools/step_times. docs/cost-model.md gives the figure behind each.
FORWARD_OP_SECONDS = 20e-6
# Replica threads share the GIL, so their ops run one at a time, and handing it over costs extra.
REPLICA_OP_SECONDS = 28e-6
BACKWARD_OP_SECONDS = 48e-6
BACKWARD_START_SECONDS = 0.7e-3
# Each tensor of an op that takes lists of them, as optimizers' do.
LISTED_TENSOR_SECONDS = 4e-6
# These four are paid for each replica.
REPLICATED_TENSOR_SECONDS = 42e-6
REDUCED_TENSOR_SECONDS = 29e-6
SPLIT_TENSOR_SECONDS = 150e-6
REPLICA_THREAD_SECONDS = 550e-6
# cuDNN keeps its plans for each thread. A new thread makes one for each shape, or under `benchmark` tunes one.
CONVOLUTION_PLAN_SECONDS = 4.5e-3
CONVOLUTION_TUNING_SECONDS = 70e-3
# One time step of one layer and direction of an RNN, however small its batch.
FORWARD_CELL_SECONDS = 20e-6
BACKWARD_CELL_SECONDS = 36e-6

_KERNEL_FLOOR_SECONDS = 2.5e-6
_LINK_EFFICIENCY = 0.8
_PAGEABLE_BYTES_PER_SECOND = 4.3e9
# The share of the rated speed that real layers reach.
_ARITHMETIC_EFFICIENCY: dict[Precision, float] = {"float32": 0.65, "tf32": 0.25, "half": 0.4}
# A plain pointwise kernel reaches 0.8, but normalisations, reductions and changes of layout make several passes.
_BANDWIDTH_EFFICIENCY = 0.4


def find_link(name: str) -> Link:
    try:
        return LINKS[re.sub(r"gen|\.0$|[\s_-]", "", name.lower())]
    except KeyError:
        raise BadInput(f"Unknown link {name!r}.", f"The links are {', '.join(LINKS)}.") from None


@dataclass(frozen=True)
class CostModel:
    gpu: GpuModel
    link: Link

    def kernel_seconds(self, flops: float, traffic_bytes: float, precision: Precision) -> float:
        """A kernel waits for its arithmetic or for its memory, whichever is slower."""
        gpu = self.gpu
        tflops = {"float32": gpu.float32_tflops, "tf32": gpu.tf32_tflops, "half": gpu.half_tflops}[precision]
        if tflops == gpu.float32_tflops:
            precision = "float32"
        arithmetic = flops / (tflops * 1e12 * _ARITHMETIC_EFFICIENCY[precision])
        memory = traffic_bytes / (gpu.bandwidth_gbs * 1e9 * _BANDWIDTH_EFFICIENCY)
        return _KERNEL_FLOOR_SECONDS + max(arithmetic, memory)

    def peer_seconds(self, size: float) -> float:
        rated_gbs = self.gpu.nvlink_gbs if self.link.name == "nvlink" else None
        speed = rated_gbs * 1e9 * _LINK_EFFICIENCY if rated_gbs else self.link.bytes_per_second
        return self.link.latency_seconds + size / speed

    def host_copy_seconds(self, size: float, pinned: bool) -> float:
        """The host is reached over PCIe even where the GPUs have NVLink."""
        pcie = LINKS[self.gpu.pcie] if self.link.name == "nvlink" else self.link
        speed = pcie.bytes_per_second if pinned else min(pcie.bytes_per_second, _PAGEABLE_BYTES_PER_SECOND)
        return pcie.latency_seconds + size / speed
