"""Charges a kernel's arithmetic and memory traffic to the clock."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from dpdoctor.backends.simulated.machine import in_backward, machine
from dpdoctor.hardware.costs import Precision

# The cost of an op covers this many tensors.
_USUAL_OPERANDS = 4


def launch(device: int, tensors: Iterable[torch.Tensor], flops: int = 0, precision: Precision = "float32") -> None:
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
    seconds = machine.costs.kernel_seconds(flops, sum(sizes), precision)
    machine.clock.launch(device, seconds, in_backward(), max(0, len(sizes) - _USUAL_OPERANDS))


def precision_of(dtype: torch.dtype, library: str) -> Precision:
    """`library` is "matmul", "conv" or "rnn": each has its own switch for TF32."""
    if dtype.itemsize < 4:
        return "half"
    setting = torch._C._get_fp32_precision_getter("cuda", library)
    return "tf32" if dtype == torch.float32 and setting == "tf32" else "float32"
