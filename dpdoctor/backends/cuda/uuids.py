"""The UUIDs of CUDA's devices. Run as a program, it prints them in CUDA's order. Neither opens a context."""

from __future__ import annotations

import ctypes
import uuid

import torch

# cudaDeviceProp starts with a name of 256 bytes and then the UUID, in every release of CUDA.
_UUID_BYTES = slice(256, 272)
_PROPERTIES_BYTES = 4096


def device_uuid(device: int) -> str:
    """Return the UUID as NVML writes a whole GPU's."""
    properties = torch.cuda.get_device_properties(device)
    if hasattr(properties, "uuid"):
        return f"GPU-{properties.uuid}"
    # Torch 2.4 does not pass it on from the CUDA runtime, which it has loaded.
    runtime, answer = ctypes.CDLL(None), ctypes.create_string_buffer(_PROPERTIES_BYTES)
    getattr(runtime, "cudaGetDeviceProperties_v2", runtime.cudaGetDeviceProperties)(answer, device)
    return f"GPU-{uuid.UUID(bytes=answer.raw[_UUID_BYTES])}"


def device_uuids() -> list[str]:
    torch.cuda.init()
    return [device_uuid(device) for device in range(torch.cuda.device_count())]


if __name__ == "__main__":
    print(*device_uuids())
