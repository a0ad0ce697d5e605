"""Estimates how long an op's kernels take.

The GPU's rated figures give a lower bound. Sums of small decision trees, which `tools/step_times` fits to times on
one GPU, say by what factor real kernels miss it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from dpdoctor.hardware.gpus import MODELS, GpuModel
from dpdoctor.hardware.kernels import Kernel, Precision
from dpdoctor.hardware.trees import Tree, decide

MEASURED_GPU = MODELS["h200"]
# The time of a kernel that does nothing, with the gap before the next.
FLOOR_SECONDS = 2e-6
# The shares of the rated figures that the best kernels reach.
_BEST_ARITHMETIC = 0.8
_BEST_BANDWIDTH = 0.85
# A tile of 2 × 2 outputs takes 16 products in place of 36.
_WINOGRAD_SAVING = 36 / 16
_LARGER_BATCH = 8

Models = Mapping[str, list[Tree]]


def limits(kernel: Kernel, gpu: GpuModel) -> tuple[float, float]:
    """Return the least time for the kernel's arithmetic, and the least for its memory traffic."""
    return (
        kernel.flops / (gpu.tflops(kernel.precision) * 1e12 * _BEST_ARITHMETIC),
        kernel.traffic_bytes / (gpu.bandwidth_gbs * 1e9 * _BEST_BANDWIDTH),
    )


def bound(kernel: Kernel, gpu: GpuModel = MEASURED_GPU) -> float:
    return FLOOR_SECONDS + max(limits(kernel, gpu))


def features(kernel: Kernel) -> dict[str, float]:
    arithmetic, memory = limits(kernel, MEASURED_GPU)
    sizes = {"microseconds": 1e6 * max(arithmetic, memory), "outputs": kernel.outputs}
    precision = ("float32", "tf32", "half").index(kernel.precision)
    return kernel.facts | sizes | {"intensity": arithmetic / max(memory, 1e-15), "precision": precision}


def fitted_seconds(kernel: Kernel, models: Models) -> float:
    """Return the time on the GPU that was measured. The leaves are thousandths of a logarithm."""
    facts = features(kernel)
    total = sum(decide(tree, facts) for name in kernel.models for tree in models.get(name, ()))
    return bound(kernel) * math.exp(total / 1000)


def seconds(kernel: Kernel, gpu: GpuModel) -> float:
    """Return the time on any GPU.

    One that is half as large takes about as long as the measured one takes over twice the work. That is then corrected
    for its own balance of arithmetic and bandwidth.
    """
    kernel = kernel._replace(precision=precision_on(gpu, kernel.precision))
    if gpu.capability < (8, 0) and _suits_winograd(kernel):
        kernel = kernel._replace(flops=kernel.flops / _WINOGRAD_SAVING)
    arithmetic, memory = limits(kernel, MEASURED_GPU)
    processors = MEASURED_GPU.multiprocessors / gpu.multiprocessors * MEASURED_GPU.float32_tflops / gpu.float32_tflops
    weight = 0.5 * memory / max(arithmetic + memory, 1e-15)
    size = (MEASURED_GPU.bandwidth_gbs / gpu.bandwidth_gbs) ** weight * math.sqrt(processors) ** (1 - weight)
    # A reduction gets more results, and not longer ones.
    facts = {name: value * size if name == "last_result" else value for name, value in kernel.facts.items()}
    larger = _enlarged(kernel, size)._replace(facts=facts)
    measured, its_bound, own_bound = fitted_seconds(larger, _shipped()), bound(larger), bound(kernel, gpu)
    if measured <= its_bound:
        return own_bound * measured / its_bound
    # What a kernel loses beyond its bound partly hides behind a higher bound.
    return math.sqrt(measured**2 - its_bound**2 + own_bound**2)


def growing_share(kernel: Kernel, gpu: GpuModel, own_seconds: float) -> float:
    """Return the share of a kernel's time that grows with the batch. The rest is lost to a GPU that is not full."""
    ratio = seconds(_enlarged(kernel, _LARGER_BATCH), gpu) / own_seconds
    return min(1.0, max(0.0, (ratio - 1) / (_LARGER_BATCH - 1)))


def _enlarged(kernel: Kernel, factor: float) -> Kernel:
    return kernel._replace(**{name: getattr(kernel, name) * factor for name in ("flops", "traffic_bytes", "outputs")})


def _suits_winograd(kernel: Kernel) -> bool:
    """Return whether cuDNN has a Winograd kernel for this on GPUs from before TF32, and none on the measured one."""
    if kernel.precision != "float32" or kernel.models[0] not in ("convolution forward", "convolution input"):
        return False
    facts = kernel.facts
    return facts["window"] == 9 and facts["stride"] == facts["dilation"] == facts["groups"] == 1


def precision_on(gpu: GpuModel, precision: Precision) -> Precision:
    """Return `float32` where the GPU has no tensor cores for this precision."""
    return precision if gpu.capability >= {"tf32": (8, 0), "half": (7, 0)}.get(precision, (0, 0)) else "float32"


@cache
def _shipped() -> Models:
    models: Models = json.loads((files(__package__) / "kernel_times.json").read_text())
    return models
