"""Accounts for a kernel that does not run: its time, the values that it would write, and the guess."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch

from dpdoctor.backends.simulated.kernels.work import launch, launch_flops, precision_of
from dpdoctor.backends.simulated.machine import in_backward, machine
from dpdoctor.backends.simulated.values import lazy, noise
from dpdoctor.backends.simulated.values.contents import ByteSource, View, write

_COUNTS_AND_INDICES = (torch.int16, torch.int32, torch.int64, torch.bool)


def skip_kernel(
    name: str,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor] = (),
    updated: Sequence[torch.Tensor] = (),
    flops: int = 0,
) -> None:
    """Stand in for one launch. `outputs` get noise, and `updated` keep their old values, which are no longer exact."""
    tensors = [*inputs, *outputs, *updated]
    device = machine.open_context(tensors[0].get_device() if tensors else None, "a kernel")
    machine.kernels_loaded.add(name)
    if flops:
        launch_flops(device, tensors, flops, precision_of(tensors[0].dtype, "matmul"))
    else:
        launch(device, tensors, "triton")
    # The same inputs give the same noise, as a checkpoint's second forward pass needs.
    fingerprint = hash((zlib.crc32(name.encode()), *(View(tensor).fingerprint for tensor in inputs)))
    for index, output in enumerate(outputs):
        write(output, _noise_for(output, fingerprint + index))
    for tensor in updated:
        lazy.mark_inexact(tensor)
    guess = machine.guess("skipped", name)
    if guess is not None and any(tensor.dtype in _COUNTS_AND_INDICES for tensor in (*outputs, *updated)):
        guess.wrote_integers = True


def _noise_for(output: torch.Tensor, fingerprint: int) -> ByteSource:
    if output.is_floating_point() and in_backward() and not torch.is_grad_enabled():
        return noise.gradient(output.dtype)
    if output.is_floating_point() and output.dim() < 2:
        # One number for each row is a loss, a norm or a sum of exponentials, whose logarithm or root gets taken.
        return noise.positive(output.dtype, fingerprint)
    return noise.unrelated(output.dtype, output.numel(), fingerprint)
