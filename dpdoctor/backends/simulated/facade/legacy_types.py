"""Implements `torch.cuda.FloatTensor` and the other legacy types, which older scripts still use."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch

from dpdoctor.backends.tensors import wrap_tensor_method
from dpdoctor.compat.patch import replace, wrap

_KINDS = "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()


class _CudaTensorType(type):
    dtype: torch.dtype
    layout = torch.strided
    is_cuda = True
    is_sparse = False

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        if args and all(isinstance(size, Integral) for size in args):
            args = (torch.Size(args),)
        if args and not isinstance(args[0], torch.Size):
            return torch.as_tensor(args[0], dtype=cls.dtype).to("cuda" if device is None else device)
        return torch.empty(args[0] if args else 0, dtype=cls.dtype, device="cuda" if device is None else device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and instance.is_cuda and instance.dtype == cls.dtype


def install() -> None:
    by_name = {}
    for kind in _KINDS:
        name = f"{kind}Tensor"
        legacy = _CudaTensorType(name, (), {"dtype": getattr(torch, name).dtype, "__module__": "torch.cuda"})
        by_name[f"torch.cuda.{name}"] = legacy
        # Torch's own go straight to the real CUDA backend.
        replace(torch.cuda, name, legacy)

    def cuda_type(named: Any) -> _CudaTensorType | None:
        return named if isinstance(named, _CudaTensorType) else by_name.get(named) if isinstance(named, str) else None

    # C++ knows neither these classes nor where their names should lead.
    @wrap_tensor_method("type")
    def convert(original: Any, tensor: torch.Tensor, /, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        wanted = cuda_type(dtype)
        if wanted is None:
            return original(tensor) if dtype is None else original(tensor, dtype, *args, **kwargs)
        return tensor.to(tensor.device if tensor.is_cuda else "cuda", wanted.dtype)

    default_is_cuda = False
    make_tensor = torch.Tensor.__new__

    def new_on_default_device(cls: type, *args: Any, **kwargs: Any) -> Any:
        made: torch.Tensor = make_tensor(cls, *args, **kwargs)
        is_alias = bool(args) and isinstance(args[0], torch.Tensor)
        return made.cuda() if default_is_cuda and cls is torch.Tensor and not kwargs and not is_alias else made

    # A CUDA type as the default is a default dtype and a default device.
    @wrap(torch, "set_default_tensor_type")
    def set_default(original: Any, named: Any) -> None:
        nonlocal default_is_cuda
        wanted = cuda_type(named)
        if wanted is None:
            original(named)
        else:
            torch.set_default_dtype(wanted.dtype)
            # `torch.Tensor(...)` takes no notice of the default device.
            replace(torch.Tensor, "__new__", new_on_default_device)
        if wanted is not None or default_is_cuda:
            torch.set_default_device("cuda" if wanted else None)
        default_is_cuda = wanted is not None
