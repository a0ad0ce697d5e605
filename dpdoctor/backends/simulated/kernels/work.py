"""Charges a kernel's arithmetic and memory traffic to the clock."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable

import torch

from dpdoctor.backends.simulated.machine import in_backward, machine
from dpdoctor.hardware import costs
from dpdoctor.hardware.costs import Precision

# The cost of an op covers this many tensors.
_USUAL_OPERANDS = 4
_thread = threading.local()


def launch(device: int, tensors: Iterable[torch.Tensor], flops: int = 0, precision: Precision = "float32") -> None:
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
    seconds = machine.costs.kernel_seconds(flops, sum(sizes), precision)
    machine.clock.launch(device, seconds, in_backward(), max(0, len(sizes) - _USUAL_OPERANDS))


def launch_cells(device: int, cells: int, flops: int, precision: Precision) -> None:
    """An RNN waits for its arithmetic or for its cells to be queued, whichever is slower."""
    each = costs.BACKWARD_CELL_SECONDS if in_backward() else costs.FORWARD_CELL_SECONDS
    machine.clock.launch(device, max(cells * each, machine.costs.kernel_seconds(flops, 0, precision)), in_backward())


def plan(device: int, problem: Hashable) -> None:
    """cuDNN keeps its plans for each thread. Replicas plan side by side, so each holds up only its own GPU."""
    planned = vars(_thread).setdefault("planned", set())
    if not in_backward() and (device, problem) not in planned:
        planned.add((device, problem))
        tunes = torch.backends.cudnn.benchmark
        machine.clock.transfer([device], costs.CONVOLUTION_TUNING_SECONDS if tunes else costs.CONVOLUTION_PLAN_SECONDS)


def precision_of(dtype: torch.dtype, library: str) -> Precision:
    """`library` is "matmul", "conv" or "rnn": each has its own switch for TF32."""
    if dtype.itemsize < 4:
        return "half"
    setting = torch._C._get_fp32_precision_getter("cuda", library)
    return "tf32" if dtype == torch.float32 and setting == "tf32" else "float32"
