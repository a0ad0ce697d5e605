"""Lists the ops that `dpdoctor calibrate` times, and turns their times into factors on the kernel model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple, get_args

from dpdoctor.hardware import kernel_times, kernels
from dpdoctor.hardware.gpus import GpuModel
from dpdoctor.hardware.kernels import Kernel, Operand, Precision

# Rows, and the widths before and after.
_PRODUCTS = [(8192, 1024, 4096), (32768, 768, 768), (4096, 4096, 4096), (32768, 2048, 512)]
# Batch, the channels before and after, side, kernel and groups.
_CONVOLUTIONS = [
    (64, 64, 64, 56, 3, 1), (128, 128, 128, 28, 3, 1), (128, 256, 256, 14, 3, 1), (16, 128, 128, 128, 3, 1),
    (64, 256, 64, 56, 1, 1), (128, 256, 1024, 14, 1, 1),
]  # fmt: skip
_DEPTHWISE = [(64, 144, 144, 56, 3, 144), (128, 240, 240, 28, 5, 240), (64, 192, 192, 28, 7, 192)]
# Batch, heads, length and the width of a head.
_ATTENTIONS = [(16, 12, 512, 64), (4, 16, 2048, 64), (4, 16, 1024, 128)]
_IMAGES = [(64, 256, 56, 56), (128, 512, 28, 28), (32, 64, 112, 112)]


class Probe(NamedTuple):
    op: str
    direction: str
    precision: Precision
    sizes: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.op} {self.direction} {self.precision} {'x'.join(map(str, self.sizes))}"

    def kernel(self) -> Kernel:
        if self.op == "product":
            rows, before, after = self.sizes
            weight = self._dense(before, after)._replace(strides=(1, before))
            return kernels.product(self._dense(rows, before), weight, False, self.precision)
        if self.op == "convolution":
            batch, before, after, side, size, groups = self.sizes
            shapes = (batch, before, side, side), (after, before // groups, size, size), (batch, after, side, side)
            options = (1, 1), (1, 1), groups, False
            return kernels.convolution(self.direction, shapes, *options, self._dense(), False, self.precision)
        tensor = self._dense(*self.sizes)
        if self.op == "attention":
            return kernels.attention(self.attention_backend, False, tensor, tensor, False, False, False)
        if self.op == "native_batch_norm":
            channels = Operand(self.sizes[1:2], (1,), 4)
            return kernels.streaming(self.op, [tensor, *[channels] * 4, tensor, channels, channels])
        return kernels.streaming(self.op, [tensor] * 3)

    @property
    def attention_backend(self) -> str:
        return "flash" if self.precision == "half" else "efficient"

    def _dense(self, *shape: int) -> Operand:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Operand(shape, strides, 2 if self.precision == "half" else 4)


def all_probes() -> list[Probe]:
    probes = []
    for precision in get_args(Precision):
        probes += [Probe("product", "forward", precision, sizes) for sizes in _PRODUCTS]
        shapes = _CONVOLUTIONS + _DEPTHWISE * (precision != "tf32")
        probes += [Probe("convolution", way, precision, x) for x in shapes for way in ("forward", "input", "weight")]
        if precision != "tf32":
            probes += [Probe("attention", "forward", precision, sizes) for sizes in _ATTENTIONS]
            probes += [Probe(op, "forward", precision, x) for x in _IMAGES for op in ("native_batch_norm", "add")]
    return probes


def group_of(kernel: Kernel, gpu: GpuModel) -> str:
    """Return the name of the factor that applies to a kernel."""
    if kernel.models[0].startswith("depthwise"):
        return "depthwise convolution"
    if not kernel.flops:
        return "batch norm" if kernel.family == "batch_norm" else "memory-bound"
    family = "product" if kernel.family == "recurrent" else kernel.family
    return f"{kernel_times.precision_on(gpu, kernel.precision)} {family}"


def factors(seconds: Mapping[str, float], gpu: GpuModel) -> dict[str, float]:
    """Return, for each group, how many times as long its probes took as the model says."""
    ratios = defaultdict(list)
    for probe in all_probes():
        if probe.name in seconds:
            kernel = probe.kernel()
            ratios[group_of(kernel, gpu)].append(seconds[probe.name] / kernel_times.seconds(kernel, gpu))
    return {group: median(found) for group, found in ratios.items()}
