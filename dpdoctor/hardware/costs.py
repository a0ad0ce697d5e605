"""Estimates what an op and Python's work cost. This is the cost model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from dpdoctor.hardware import kernel_times, probes
from dpdoctor.hardware.gpus import GpuModel
from dpdoctor.hardware.host import HostCosts, fitted, measured_host
from dpdoctor.hardware.kernels import Kernel, Precision
from dpdoctor.hardware.links import Link, Links
from dpdoctor.record.calibration import Calibration
from dpdoctor.record.work import Work

# The shares of the rated figures that whole networks reach. They price the ops whose shapes are not known.
_ARITHMETIC_EFFICIENCY: dict[Precision, float] = {"float32": 0.65, "tf32": 0.25, "half": 0.4}
_BANDWIDTH_EFFICIENCY = 0.4


def host_factors(calibration: Calibration) -> tuple[float, float]:
    """Return how many times as long as on the fitted host its main thread takes, and its autograd threads."""
    theirs, ours = fitted("probe") | calibration.host, fitted("probe")
    main = (theirs["forward"] + theirs["update"]) / (ours["forward"] + ours["update"])
    return main, theirs["backward"] / ours["backward"]


@dataclass(frozen=True)
class CostModel:
    gpu: GpuModel
    link: Link
    calibration: Calibration | None = None

    @cached_property
    def host(self) -> HostCosts:
        if self.calibration is None:
            return measured_host()
        return measured_host().scaled(*host_factors(self.calibration), self.calibration.host.get("plan"))

    @cached_property
    def _kernel_factors(self) -> dict[str, float]:
        return probes.factors(self.calibration.kernels, self.gpu) if self.calibration else {}

    @property
    def links(self) -> Links:
        return Links(self.gpu, self.link, calibration=self.calibration)

    def kernel(self, kernel: Kernel, in_backward: bool) -> Work:
        """Return an op's cost, less the launch that every op of its family needs."""
        modelled, host = kernel_times.seconds(kernel, self.gpu), self.host.thread(in_backward)
        seconds = modelled * self._kernel_factors.get(probes.group_of(kernel, self.gpu), 1.0)
        if kernel.family == "recurrent":
            # Each cell reads the weights and waits for the one before it, so only the arithmetic grows with the batch.
            growing = min(seconds, self._arithmetic_seconds(kernel.flops, kernel.precision))
            launches = kernel.cells * host["cell"]
            fixed = max(0.0, seconds - max(launches, growing))
            return Work(ops=1, cells=launches, cell_arithmetic=growing, fixed=fixed)
        growing = seconds * kernel_times.growing_share(kernel, self.gpu, modelled)
        least_arithmetic, least_memory = kernel_times.limits(kernel, self.gpu)
        arithmetic = growing * min(1.0, least_arithmetic / max(least_memory, 1e-15))
        memory, fixed = growing - arithmetic, seconds - growing
        return Work(ops=1, host=kernel.listed * host["listed"], arithmetic=arithmetic, memory=memory, fixed=fixed)

    def op(self, flops: float, traffic_bytes: float, precision: Precision = "float32") -> Work:
        """Return the rough cost of an op whose shapes are not known, less its launch."""
        arithmetic = self._arithmetic_seconds(flops, precision)
        memory = max(0.0, self.memory_seconds(traffic_bytes) - arithmetic)
        return Work(ops=1, arithmetic=arithmetic, memory=memory, fixed=kernel_times.FLOOR_SECONDS)

    def rnn(self, cells: int, flops: float, precision: Precision, backward: bool) -> Work:
        """Return the rough cost of an RNN whose shapes are not known."""
        launches = cells * self.host.thread(backward)["cell"]
        return Work(ops=1, cells=launches, cell_arithmetic=self._arithmetic_seconds(flops, precision))

    def _arithmetic_seconds(self, flops: float, precision: Precision) -> float:
        tflops = self.gpu.tflops(precision)
        efficiency = _ARITHMETIC_EFFICIENCY["float32" if tflops == self.gpu.float32_tflops else precision]
        factor = self._kernel_factors.get(f"{kernel_times.precision_on(self.gpu, precision)} product", 1.0)
        return factor * flops / (tflops * 1e12 * efficiency)

    def memory_seconds(self, size: float) -> float:
        factor = self._kernel_factors.get("memory-bound", 1.0)
        return factor * size / (self.gpu.bandwidth_gbs * 1e9 * _BANDWIDTH_EFFICIENCY)
