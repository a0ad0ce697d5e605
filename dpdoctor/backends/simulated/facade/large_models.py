"""Lets a model of billions of parameters be built on a small host.

Past the first few hundred million, only the start of each large weight is initialised. The operating system
never provides the rest, and the start stands in for the whole when the weight moves to a GPU.
"""

from __future__ import annotations

from typing import Any

import torch

from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.values import uploads
from dpdoctor.hooks.patch import wrap

_INITIALISED_IN_FULL = 1 << 29
_SMALLEST_SKIPPED = 1 << 20


def install() -> None:
    if machine.settings.real_values:
        return
    seen = 0

    def initialise(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        nonlocal seen
        if tensor.is_cpu and tensor.dim() > 1 and tensor.numel() >= _SMALLEST_SKIPPED and tensor.is_contiguous():
            seen += tensor.numel()
            if seen > _INITIALISED_IN_FULL:
                # Whole rows, so that the fan-in stays the same.
                original(tensor.detach()[: -(-uploads.SAMPLED // tensor.stride(0))], *args, **kwargs)
                uploads.known_by_their_start.add(tensor.untyped_storage())
                return tensor
        original(tensor, *args, **kwargs)
        return tensor

    for name in ("_no_grad_uniform_", "_no_grad_normal_", "_no_grad_trunc_normal_", "kaiming_uniform_"):
        wrap(torch.nn.init, name)(initialise)
