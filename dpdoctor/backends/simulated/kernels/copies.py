"""Copies between the host and virtual GPUs, and reads of single values."""

from __future__ import annotations

import math
from typing import Any

import torch

from dpdoctor.backends.simulated.kernels import folding
from dpdoctor.backends.simulated.kernels.registry import kernel, library
from dpdoctor.backends.simulated.kernels.storage import resize
from dpdoctor.backends.simulated.kernels.work import launch
from dpdoctor.backends.simulated.machine import in_backward, machine
from dpdoctor.backends.simulated.tensors import is_virtual
from dpdoctor.backends.simulated.values import downloads, lazy
from dpdoctor.backends.simulated.values.contents import View, is_dense, write
from dpdoctor.backends.tensors import size_of
from dpdoctor.units import MIB

# A larger tensor is read in parts, or the host would hold all its values twice.
_MAX_BYTES_READ = 64 * MIB


@kernel("_copy_from")
def copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if target.numel() == 0:
        return target
    if source.shape != target.shape:
        source = source.expand(target.shape)
    if source.get_device() == target.get_device():
        launch(target.get_device(), [source, target], "copy_")
        copy_values(source, target)
        return target
    _stage(source, target, non_blocking)
    size = size_of(target)
    if is_virtual(source) and is_virtual(target):
        machine.clock.transfer([source.get_device(), target.get_device()], machine.costs.links.peer_copy(size))
        copy_values(source, target)
        return target
    device = max(source.get_device(), target.get_device())
    pinned = (target if is_virtual(source) else source).is_pinned()
    machine.clock.launch(device, machine.costs.links.host_copy(size, pinned), in_backward())
    if not (pinned and non_blocking):
        machine.clock.synchronise(device)
    if is_virtual(target):
        lazy.upload(target, source)
    elif downloads.copy_start(source, target):
        machine.guess("number", "a value read from the GPU")
    else:
        _download(source, target)
    return target


def _download(source: torch.Tensor, target: torch.Tensor) -> None:
    parts = [(source, target)]
    if size_of(source) > _MAX_BYTES_READ and source.is_contiguous() and target.is_contiguous():
        count = _MAX_BYTES_READ // source.element_size()
        parts = list(zip(source.view(-1).split(count), target.view(-1).split(count), strict=True))
    for on_gpu, on_host in parts:
        values = _read(on_gpu)
        with lazy.on_cpu():
            values = values.conj() if source.is_conj() else values
            on_host.copy_(-values if source.is_neg() else values)


# Their fallbacks would resolve a lazy sign or conjugate by copying, which comes back here.
for _key in ("Conjugate", "Negative"):
    library("aten").impl("_copy_from", torch.library.fallthrough_kernel, _key)


@kernel("_copy_from_and_resize")
def copy_from_and_resize(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return copy_from(source, resize(target, source.shape) if is_virtual(target) else target.resize_(source.shape))


def _same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_contiguous() and second.is_contiguous():
        return True
    return first.stride() == second.stride() and is_dense(first)


def _stage(source: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> None:
    """Allocate a copy's temporary, if it needs one. Only contiguous bytes cross to or from the host."""
    if is_virtual(source) == is_virtual(target):
        return
    on_gpu, on_host = (source, target) if is_virtual(source) else (target, source)
    if non_blocking and source.dtype != target.dtype:
        machine.use_briefly(on_gpu.get_device(), size_of(on_host))
    elif not _same_layout(source, target) and not on_gpu.is_contiguous():
        machine.use_briefly(on_gpu.get_device(), size_of(on_gpu))


def copy_values(source: torch.Tensor, target: torch.Tensor) -> None:
    if source.dtype == target.dtype and _same_layout(source, target) and _is_plain(source, target):
        write(target, View(source))
        return
    conjugate, negate = source.is_conj() != target.is_conj(), source.is_neg() != target.is_neg()

    def convert(values: torch.Tensor) -> list[torch.Tensor]:
        values = values.conj_physical() if conjugate else values
        return [-values if negate else values]

    lazy.define("copy", [target], convert, [source], pointwise=True)


def _is_plain(*tensors: torch.Tensor) -> bool:
    return not any(tensor.is_conj() or tensor.is_neg() for tensor in tensors)


def _read(tensor: torch.Tensor) -> torch.Tensor:
    values, exact = lazy.read(tensor)
    if not exact:
        decides = tensor.dtype == torch.bool and tensor.numel() == 1
        machine.guess("branch" if decides else "number", "a value read from the GPU")
        if tensor.dtype in (torch.int32, torch.int64):
            folding.note_made_up_integers()
    return values


@kernel("_local_scalar_dense")
def item(tensor: torch.Tensor) -> Any:
    machine.clock.synchronise(tensor.get_device())
    with lazy.on_cpu():
        value = _read(tensor).item()
    made_up_overflow = isinstance(value, float) and not math.isfinite(value) and not View(tensor).exact
    return 1.0 if made_up_overflow else value
