"""Charges the clock with an op's kernels and with their launch."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from dpdoctor.backends.simulated.machine import in_backward, machine
from dpdoctor.backends.simulated.tensors import locate
from dpdoctor.hardware import kernels
from dpdoctor.hardware.kernels import Family, Kernel, Operand, Precision
from dpdoctor.record.work import Work

_thread = threading.local()
_tuned: set[Hashable] = set()


def operand(tensor: torch.Tensor) -> Operand:
    shape = tuple(tensor.shape)
    strides = tensor.stride() if tensor.layout == torch.strided else (0,) * len(shape)
    return Operand(shape, strides, tensor.element_size(), tensor.dtype == torch.bfloat16)


def launch(device: int, tensors: Iterable[torch.Tensor], name: str = "", along_last: bool = False) -> None:
    """Charge an op that does little but read and write `tensors`, of which its results come last."""
    tensors = list(tensors)
    launch_as(device, tensors, kernels.streaming, name, tuple(map(operand, tensors)), along_last)


def launch_as(device: int, tensors: Sequence[torch.Tensor], describe: Callable[..., Kernel], *facts: Hashable) -> None:
    """Charge the op that `describe(*facts)` describes."""
    _record_streams(device, tensors)
    backward = in_backward()
    work, family = _priced(backward, describe, *facts)
    machine.clock.launch(device, work, backward, family)


def launch_flops(device: int, tensors: Sequence[torch.Tensor], flops: int, precision: Precision) -> None:
    """Charge an op of a kind that the kernel model was not fitted to."""
    _record_streams(device, tensors)
    traffic = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    machine.clock.launch(device, machine.costs.op(flops, traffic, precision), in_backward())


@functools.lru_cache(maxsize=1 << 13)
def _priced(backward: bool, describe: Callable[..., Kernel], *facts: Any) -> tuple[Work, Family]:
    kernel = describe(*facts)
    return machine.costs.kernel(kernel, backward), kernel.family


def _record_streams(device: int, tensors: Sequence[torch.Tensor]) -> None:
    """Do as the engine does, which calls `record_stream` on a gradient that it hands to a node on another stream."""
    if stream := machine.streams.of_node(device):
        for storage, _ in (locate(tensor) for tensor in tensors if tensor.layout == torch.strided):
            if storage is not None:
                machine.record_stream(storage, stream)


def plan(device: int, problem: Hashable) -> None:
    """Charge cuDNN's plan for a convolution, unless it has one already."""
    tunes, planned = torch.backends.cudnn.benchmark, vars(_thread).setdefault("planned", set())
    if os.environ.get("TORCH_CUDNN_V8_API_DISABLED") == "1":
        machine.clock.launch(device, Work(planning=machine.costs.host.older_cudnn_call), in_backward())
        # What this interface tunes, it keeps for the whole process.
        if not tunes:
            return
        planned = _tuned
    if not in_backward() and (device, problem) not in planned:
        planned.add((device, problem))
        machine.clock.launch(device, machine.costs.host.planning(1, tunes), False)


def precision_of(dtype: torch.dtype, library: str) -> Precision:
    """`library` is "matmul", "conv" or "rnn": each has its own switch for TF32."""
    if dtype == torch.bfloat16 and machine.costs.gpu.capability < (8, 0):
        # Tensor cores before Ampere take only float16.
        return "float32"
    if dtype.itemsize < 4:
        return "half"
    setting = torch._C._get_fp32_precision_getter("cuda", library)
    return "tf32" if dtype == torch.float32 and setting == "tf32" else "float32"
