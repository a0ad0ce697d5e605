"""Lets a model of billions of parameters be built on a small host.

Past the first gibibyte, only the start of each large weight is written, whether by an initialiser, a copy or a change
of type. The operating system never provides the rest, and the start stands in for the whole when the weight moves
to a GPU.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.values import uploads
from dpdoctor.backends.tensors import size_of, wrap_tensor_method
from dpdoctor.compat.patch import wrap
from dpdoctor.units import GIB

_MAX_BYTES_IN_FULL = GIB
_SMALLEST_SKIPPED = 1 << 20
_INITIALISERS = ("_no_grad_uniform_", "_no_grad_normal_", "_no_grad_trunc_normal_", "kaiming_uniform_")
_CONVERSIONS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}


class _Allowance:
    def __init__(self) -> None:
        self._spent = 0
        self._granted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def spend(self, size: int) -> bool:
        self._spent += size
        return self._spent <= _MAX_BYTES_IN_FULL

    def covers(self, weight: torch.Tensor) -> bool:
        """Return whether the budget lets the weight be written in full. One that is initialised twice counts once."""
        storage = weight.untyped_storage()
        if storage not in self._granted and self.spend(storage.nbytes()):
            self._granted.add(storage)
        return storage in self._granted


_allowance = _Allowance()


def _is_large(tensor: torch.Tensor) -> bool:
    # Lazy parameters have no size yet, and other subclasses may have no storage.
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    return tensor.dim() > 1 and tensor.numel() >= _SMALLEST_SKIPPED and tensor.is_contiguous()


def _start_of(weight: torch.Tensor) -> torch.Tensor:
    """Return the start of a weight, in whole rows, so that the fan-in stays the same."""
    return weight.detach()[: -(-uploads.SAMPLED // weight.stride(0))]


def _leave_unwritten(weight: torch.Tensor) -> None:
    uploads.known_by_their_start.add(weight.untyped_storage())
    _cover_later_writes()


def _copy_of_start(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    copy = torch.empty_like(weight, dtype=dtype, device=weight.device)
    _start_of(copy).copy_(_start_of(weight))
    _leave_unwritten(copy)
    return copy


def _initialise(original: Any, /, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Wrap a function of `torch.nn.init` so that it writes only the start of a large weight."""
    if _is_large(tensor) and not _allowance.covers(tensor):
        original(_start_of(tensor), *args, **kwargs)
        _leave_unwritten(tensor)
    else:
        original(tensor, *args, **kwargs)
    return tensor


def _initialise_again(original: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Wrap `weight.data.normal_()` and the like, with which many models overwrite a layer's first weights."""
    is_skipped = _is_large(tensor) and uploads.is_partly_known(tensor)
    original(_start_of(tensor) if is_skipped else tensor, *args, **kwargs)
    return tensor


def _deep_copy(original: Any, weight: torch.nn.Parameter, memo: dict[int, Any]) -> Any:
    """Copy only the start of a large weight. `nn.TransformerEncoder` builds one layer and copies it."""
    is_new = id(weight) not in memo and _is_large(weight) and weight.is_floating_point()
    if is_new and (uploads.is_partly_known(weight) or not _allowance.spend(size_of(weight))):
        memo[id(weight)] = torch.nn.Parameter(_copy_of_start(weight, weight.dtype), weight.requires_grad)
    return original(weight, memo)


def _convert_skipped_weights(module: torch.nn.Module, dtype: torch.dtype) -> None:
    for weight in module.parameters():
        if _is_large(weight) and weight.dtype != dtype and uploads.is_partly_known(weight):
            weight.data = _copy_of_start(weight, dtype)


def _convert(dtype: torch.dtype, original: Any, module: torch.nn.Module) -> Any:
    """Wrap `model.half()` and the like, which would write every weight anew."""
    _convert_skipped_weights(module, dtype)
    return original(module)


def _move_or_convert(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `model.to(dtype)`. If a GPU is named as well, nothing is written on the host."""
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if dtype is not None and dtype.is_floating_point and (device is None or device.type == "cpu"):
        _convert_skipped_weights(module, dtype)
    return original(module, *args, **kwargs)


@functools.cache
def _cover_later_writes() -> None:
    """Patch the other ways to write a weight. This waits until one is skipped, so small models are spared."""
    for name in ("normal_", "uniform_"):
        wrap_tensor_method(name)(_initialise_again)
    for name, dtype in _CONVERSIONS.items():
        wrap(torch.nn.Module, name)(functools.partial(_convert, dtype))
    wrap(torch.nn.Module, "to")(_move_or_convert)


def install() -> None:
    if machine.settings.real_values:
        return
    # Pages that are never written take no memory, and these two would write every weight.
    for name in _INITIALISERS:
        wrap(torch.nn.init, name)(_initialise)
    wrap(torch.nn.Parameter, "__deepcopy__")(_deep_copy)
