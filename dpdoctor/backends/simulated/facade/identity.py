"""Registers the backend with torch, under a name that reads "cuda" wherever it is printed."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch.utils import backend_registration

from dpdoctor.compat.patch import replace, wrap
from dpdoctor.errors import DpdoctorError

_IMMUTABLE_TYPE = 1 << 8
_FLAGS_OFFSET = 21 * ctypes.sizeof(ctypes.c_void_p)


def install() -> None:
    # Torch refuses the name "cuda" but prints every name in lower case. So its own messages, `device.type`,
    # `Tensor.type()` and checkpoints all say what they would on a real GPU.
    torch._C._rename_privateuse1_backend("CUDA")
    hooks: Any = torch._C._acc
    hooks.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    hooks.register_python_privateuseone_device_guard(backend_registration._DummyDeviceGuard())
    # Torch's Python code must take its CUDA branches, not those for a custom backend of this name.
    wrap(torch._C, "_get_privateuse1_backend_name", torch.autograd.profiler, torch.profiler.profiler)(
        lambda _: "privateuseone"
    )
    _compare_devices_by_name()
    # C++ compares the device's type, and a CPU build has no version. Scripts and libraries branch on both.
    replace(torch.Tensor, "is_cuda", property(lambda tensor: tensor.device.type == "cuda"))
    replace(torch.version, "cuda", torch.version.cuda or "13.0")


def _compare_devices_by_name() -> None:
    """Make `tensor.device == torch.device("cuda:0")` true. The type is built in, and locked by one flag."""
    flags = ctypes.c_ulong.from_address(id(torch.device) + _FLAGS_OFFSET)
    if flags.value != torch.device.__flags__:
        raise DpdoctorError("This Python interpreter cannot simulate GPUs.", "Use a standard build of CPython.")

    def equal(first: torch.device, second: object) -> bool:
        if not isinstance(second, torch.device):
            return NotImplemented  # type: ignore[no-any-return]
        return first.index == second.index and first.type == second.type

    def hash_by_name(device: torch.device) -> int:
        return hash((len(device.type), ord(device.type[0]), -2 if device.index is None else device.index))

    flags.value &= ~_IMMUTABLE_TYPE
    replace(torch.device, "__eq__", equal)
    replace(torch.device, "__ne__", lambda first, second: not first == second)  # noqa: SIM201
    replace(torch.device, "__hash__", hash_by_name)
    flags.value |= _IMMUTABLE_TYPE
