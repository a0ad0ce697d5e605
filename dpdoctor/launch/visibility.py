"""Finds which of NVML's GPUs a script will see, and in what order."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable

from dpdoctor.launch.torch_build import installed_torch
from dpdoctor.record.physical_gpus import PhysicalGpu, bare_uuid

_SECONDS_TO_ASK_CUDA = 120


def _ask_cuda() -> list[str]:
    """Return the UUIDs of CUDA's devices, or none if it cannot tell. Starting CUDA here would spoil a later fork."""
    build = installed_torch()
    if build is None or not build.has_cuda:
        return []
    command = [sys.executable, "-m", "dpdoctor.backends.cuda.uuids"]
    # From the package's parent, so that no file in the user's folder can stand in for a module.
    folder = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    try:
        return subprocess.check_output(
            command, cwd=folder, stderr=subprocess.DEVNULL, text=True, timeout=_SECONDS_TO_ASK_CUDA
        ).split()
    except subprocess.SubprocessError:
        return []


def visible_physical_gpus(gpus: list[PhysicalGpu], ask_cuda: Callable[[], list[str]] = _ask_cuda) -> list[PhysicalGpu]:
    """Return the GPUs that CUDA shows, in its order, which is the fastest first. NVML's is by bus.

    Only CUDA knows its order, and asking takes seconds. So it is asked only where the order makes a difference.
    """
    differ = len({gpu.name for gpu in gpus}) > 1 or any(gpu.is_busy or gpu.is_mig for gpu in gpus)
    by_uuid = {bare_uuid(gpu.uuid): gpu for gpu in gpus}
    shown = [by_uuid.get(bare_uuid(uuid)) for uuid in ask_cuda()] if differ and len(by_uuid) > 1 else []
    if shown and all(shown):
        return list(filter(None, shown))
    return _named_gpus(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))


def _named_gpus(gpus: list[PhysicalGpu], variable: str | None) -> list[PhysicalGpu]:
    """Return the GPUs that a value of CUDA_VISIBLE_DEVICES names, taking its numbers in NVML's order."""
    visible: list[PhysicalGpu] = []
    for entry in map(str, range(len(gpus))) if variable is None else map(str.strip, variable.split(",")):
        if entry.isascii() and entry.isdigit():
            matches = gpus[int(entry) : int(entry) + 1]
        else:
            matches = [gpu for gpu in gpus if entry.startswith(("GPU-", "MIG-")) and gpu.uuid.startswith(entry)]
        if not matches and gpus and entry.startswith("MIG-"):
            # NVML may not list the instance, or not by this name.
            name = gpus[0].name.partition(" MIG")[0]
            matches = [PhysicalGpu(entry, f"{name} MIG", gpus[0].capability, None, None, None, 0)]
        if not matches:
            break
        visible.append(matches[0])
    # A process gets only one MIG instance.
    return [gpu for gpu in visible if gpu.is_mig][:1] or visible
