"""Estimates what an op and Python's work cost. This is the cost model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from dpdoctor.hardware.gpus import GpuModel
from dpdoctor.hardware.links import Link, Links
from dpdoctor.record.work import Work

Precision = Literal["float32", "tf32", "half"]

# Host time, as measured by tools/step_times. docs/cost-model.md gives the figure behind each.
FORWARD_OP_SECONDS = 20e-6
# Replica threads share the GIL, so their ops run one at a time, and handing it over costs extra.
REPLICA_OP_SECONDS = 28e-6
BACKWARD_OP_SECONDS = 48e-6
BACKWARD_START_SECONDS = 0.7e-3
# Each tensor beyond the usual few, in an op that takes lists of them, as optimizers' do.
_LISTED_TENSOR_SECONDS = 4e-6
_USUAL_OPERANDS = 4
# These four are paid for each replica.
REPLICATED_TENSOR_SECONDS = 42e-6
REDUCED_TENSOR_SECONDS = 29e-6
SPLIT_TENSOR_SECONDS = 150e-6
REPLICA_THREAD_SECONDS = 550e-6
# cuDNN keeps its plans for each thread. A new thread makes one for each shape, or under `benchmark` tunes one.
_CONVOLUTION_PLAN_SECONDS = 4.5e-3
_CONVOLUTION_TUNING_SECONDS = 70e-3
# One time step of one layer and direction of an RNN, however small its batch.
_FORWARD_CELL_SECONDS = 20e-6
_BACKWARD_CELL_SECONDS = 36e-6

_KERNEL_FLOOR_SECONDS = 2.5e-6
# The share of the rated speed that real layers reach.
_ARITHMETIC_EFFICIENCY: dict[Precision, float] = {"float32": 0.65, "tf32": 0.25, "half": 0.4}
# A plain pointwise kernel reaches 0.8, but normalisations, reductions and changes of layout make several passes.
_BANDWIDTH_EFFICIENCY = 0.4


def planning(shapes: int, tunes: bool) -> Work:
    """Return the cost of convolutions that are new to their thread. `tunes` is `cudnn.benchmark`."""
    return Work(plans=shapes, planning=shapes * (_CONVOLUTION_TUNING_SECONDS if tunes else _CONVOLUTION_PLAN_SECONDS))


@dataclass(frozen=True)
class CostModel:
    gpu: GpuModel
    link: Link

    @property
    def links(self) -> Links:
        return Links(self.gpu, self.link)

    def op(self, flops: float, traffic_bytes: float, precision: Precision = "float32", tensors: int = 0) -> Work:
        """Return an op's cost, less its launch. A kernel waits for the slower of its arithmetic and its memory."""
        arithmetic = self._arithmetic_seconds(flops, precision)
        return Work(
            ops=1,
            host=_LISTED_TENSOR_SECONDS * max(0, tensors - _USUAL_OPERANDS),
            arithmetic=arithmetic,
            memory=max(0.0, self.memory_seconds(traffic_bytes) - arithmetic),
            fixed=_KERNEL_FLOOR_SECONDS,
        )

    def rnn(self, cells: int, flops: float, precision: Precision, backward: bool) -> Work:
        each = _BACKWARD_CELL_SECONDS if backward else _FORWARD_CELL_SECONDS
        return Work(ops=1, cells=cells * each, cell_arithmetic=self._arithmetic_seconds(flops, precision))

    def _arithmetic_seconds(self, flops: float, precision: Precision) -> float:
        gpu = self.gpu
        tflops = {"float32": gpu.float32_tflops, "tf32": gpu.tf32_tflops, "half": gpu.half_tflops}[precision]
        if tflops == gpu.float32_tflops:
            precision = "float32"
        return flops / (tflops * 1e12 * _ARITHMETIC_EFFICIENCY[precision])

    def memory_seconds(self, size: float) -> float:
        return size / (self.gpu.bandwidth_gbs * 1e9 * _BANDWIDTH_EFFICIENCY)
