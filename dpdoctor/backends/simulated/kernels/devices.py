"""CUDA's check that an op's tensors are on one device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from dpdoctor.backends.simulated.kernels.signature import Signature, tensors_among
from dpdoctor.backends.simulated.machine import machine

# Arguments that CUDA's kernels take from the host.
_MAY_BE_ON_HOST = {"indices", "input_lengths", "target_lengths", "scalars", "lr", "batch_sizes"}
_INDEXING = ("index", "_index_put_impl_", "index_put_", "_unsafe_index")


def device_of(signature: Signature, values: list[Any]) -> int:
    named = (
        (signature.parameters[slot], tensor)
        for slot in signature.tensor_slots
        for tensor in tensors_among(values[slot])
        if not (tensor.is_cpu and _host_is_allowed(signature, signature.parameters[slot]))
    )
    if signature.name.startswith("_foreach"):
        lists = [values[slot] for slot in signature.tensor_slots if isinstance(values[slot], list)]
        for row in zip(*lists, strict=False):
            common_device(signature.name, [("other", tensor) for tensor in row])
        return max(tensor.get_device() for _, tensor in named)
    device = common_device(signature.name, named)
    if device is None:
        asked = next((value for value in values if isinstance(value, torch.device)), None)
        return machine.resolve_device(None if asked is None else asked.index)
    return device


def _host_is_allowed(signature: Signature, parameter: str) -> bool:
    if parameter == "indices":
        return signature.name in _INDEXING
    return parameter in _MAY_BE_ON_HOST or (parameter == "targets" and "ctc" in signature.name)


def common_device(op: str, named: Iterable[tuple[str, torch.Tensor | None]]) -> int | None:
    first: torch.Tensor | None = None
    for name, tensor in named:
        if tensor is None or (tensor.is_cpu and tensor.dim() == 0):
            continue
        if first is None:
            first = tensor
        elif tensor.get_device() != first.get_device():
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but got {name} is on {tensor.device}, different "
                f"from other tensors on {first.device} (when checking argument in method wrapper_CUDA_{op})"
            )
    return None if first is None or first.is_cpu else first.get_device()
