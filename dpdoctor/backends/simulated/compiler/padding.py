"""Decides which matrix products Inductor pads. On a real GPU it times each both ways."""

from __future__ import annotations

from typing import Any

import torch

from dpdoctor.backends.simulated.kernels.work import precision_of
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.hardware.costs import CostModel
from dpdoctor.hardware.kernels import Precision

# How much longer an unaligned product takes on an H200. Without tensor cores, alignment makes no difference.
_SLOWDOWN: dict[Precision, float] = {"half": 3.0, "tf32": 1.5, "float32": 1.0}
_LAUNCH_SECONDS = 10e-6
# Inductor's own margin.
_MARGIN = 1.1
_ALIGNMENT = 16


def is_faster_padded(costs: CostModel, precision: Precision, batch: int, rows: int, inner: int, columns: int) -> bool:
    """Return whether a product with unaligned rows gains more from padding than the copies cost."""
    size = 2 if precision == "half" else 4
    product = costs.op(2 * batch * rows * inner * columns, 0, precision).arithmetic
    left, right = rows * inner, inner * columns
    copied = left + right if inner * size % _ALIGNMENT or rows * size % _ALIGNMENT else right
    copies = costs.memory_seconds(batch * copied * size) + _LAUNCH_SECONDS
    return _SLOWDOWN[precision] * product > _MARGIN * (product + copies)


def should_pad(match: Any, left: torch.Tensor, right: torch.Tensor, op: Any, input: Any = None) -> bool:
    config = torch._inductor.config
    if not (config.shape_padding and left.is_cuda and right.is_cuda and left.is_floating_point()):
        return False
    sizes = [*left.shape[-2:], right.shape[-1]]
    # A dynamic size is never padded.
    unaligned = [isinstance(size, int) and size > 1 and size * left.element_size() % _ALIGNMENT > 0 for size in sizes]
    hints = [size if isinstance(size, int) else size.node.hint for size in (left.shape[:-2] or (1,)) + tuple(sizes)]
    if not any(unaligned) or not all(hints):
        return False
    # The number of rows matters only where it is the length of a line in memory.
    is_transposed = isinstance(left.stride(-2), int) and left.stride(-2) == 1
    is_slow = any(unaligned[0 if is_transposed else 1 :])
    precision = precision_of(left.dtype, "matmul")
    # A calibration changes times, and never what is allocated.
    costs = CostModel(machine.costs.gpu, machine.costs.link)
    return bool(config.force_shape_pad) or (is_slow and is_faster_padded(costs, precision, *hints))
