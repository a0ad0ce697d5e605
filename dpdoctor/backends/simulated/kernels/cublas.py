"""Matrix products: their arithmetic, and cuBLAS's workspaces."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from typing import Any

import torch

from dpdoctor.backends.simulated.cublas_workspaces import Library, Workspaces
from dpdoctor.backends.simulated.kernels.signature import Signature
from dpdoctor.backends.simulated.kernels.work import launch_as, operand, precision_of
from dpdoctor.backends.simulated.machine import Storage, in_backward, machine
from dpdoctor.backends.tensors import size_of
from dpdoctor.hardware import kernels
from dpdoctor.record.exchange import release_of

# For each op, the slots of its two factors.
_FACTORS = {
    "mm": (0, 1), "bmm": (0, 1), "mv": (0, 1), "dot": (0, 1), "_int_mm": (0, 1), "_scaled_mm": (0, 1),
    "addmm": (1, 2), "addmm_": (1, 2), "_addmm_activation": (1, 2), "baddbmm": (1, 2), "addbmm": (1, 2),
    "addmv": (1, 2),
}  # fmt: skip
_RELEASE = release_of(torch.__version__)

_sizes_set: dict[Library, int] = {}
_kept: dict[tuple[Library, int, int, int], Storage] = {}
_spare_handles: dict[int, list[int]] = defaultdict(list)
_handles_made: dict[int, int] = defaultdict(int)
_thread = threading.local()


class _Handles(dict[int, int]):
    """A thread's handle on each device. They go back to the pool when the thread ends."""

    spares = _spare_handles

    def __missing__(self, device: int) -> int:
        if not self.spares[device]:
            _handles_made[device] += 1
            self.spares[device].append(_handles_made[device])
        self[device] = self.spares[device].pop()
        return self[device]

    def __del__(self) -> None:
        for device, handle in self.items():
            self.spares[device].append(handle)


# Real backward passes run on one lasting thread for each device.
_backward_handles = _Handles()


def workspaces() -> Workspaces:
    return Workspaces.of(_RELEASE, machine.model.capability, _sizes_set)


def set_size(library: Library, size: int) -> None:
    if size < 0:
        raise RuntimeError(f"cublas workspace size must be non-negative, got {size}")
    _sizes_set[library] = size


def take_handle(device: int, lt: bool = False) -> None:
    policy = workspaces()
    if not policy.are_kept or not machine.thread.counts:
        machine.use_briefly(device, *policy.taken(lt).values())
        return
    if not hasattr(_thread, "handles"):
        _thread.handles = _Handles()
    handle = (_backward_handles if in_backward() else _thread.handles)[device]
    for library, size in policy.taken(lt).items():
        key = library, device, handle, machine.streams.on(device)
        old = _kept.get(key)
        if old is None or old.size < size:
            _kept[key] = machine.allocate(device, size, role="workspace")
            machine.dying.extend(filter(None, [old]))


def clear_workspaces() -> None:
    machine.dying.extend(_kept.values())
    _kept.clear()


def multiply(signature: Signature, values: list[Any], device: int) -> int:
    """Allocate what a matrix product needs, and return its FLOPs. Return 0 for other ops."""
    slots = _FACTORS.get(signature.name)
    if slots is None:
        return 0
    left, right = values[slots[0]], values[slots[1]]
    if left.dtype != right.dtype and signature.name != "_scaled_mm":
        raise RuntimeError(f"expected mat1 and mat2 to have the same dtype, but got: {left.dtype} != {right.dtype}")
    if left.numel() == 0 or right.numel() == 0:
        return 0
    with machine.scratch(device, *(size_of(factor) for factor in (left, right) if _needs_copy(factor))):
        has_bias = "addmm" in signature.name and values[0].dim() == 1 and min(right.shape) > 1
        take_handle(device, lt=has_bias)
    return 2 * int(left.numel()) * (int(right.shape[-1]) if right.dim() > 1 else 1)


def launch_product(signature: Signature, values: list[Any], device: int, tensors: list[torch.Tensor]) -> None:
    first, second = _FACTORS[signature.name]
    precision = precision_of(values[first].dtype, "matmul")
    launch_as(device, tensors, kernels.product, operand(values[first]), operand(values[second]), first > 0, precision)


def _needs_copy(factor: torch.Tensor) -> bool:
    """Return whether cuBLAS needs a copy. It reads rows or columns at any spacing, if their elements are adjacent."""
    if factor.dim() < 2 or math.prod(factor.shape[-2:]) == 1:
        return False
    (rows, columns), (row_step, column_step) = factor.shape[-2:], factor.stride()[-2:]
    return not (
        (column_step == 1 and row_step >= columns) or (row_step == 1 and column_step >= rows) or factor.is_contiguous()
    )
