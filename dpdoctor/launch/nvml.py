"""Makes all of dpdoctor's calls to NVML. Whatever NVML cannot tell is None."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import pynvml

from dpdoctor.record.physical_gpus import NvmlSample, NvmlUsage, PhysicalGpu

T = TypeVar("T")

_SECONDS_BETWEEN_SAMPLES = 0.02
_MAX_SAMPLES = 10_000


def _ask(query: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
    try:
        return query(*args, **kwargs)
    except pynvml.NVMLError:
        return None


def _text(value: str | bytes | None) -> str:
    return value.decode() if isinstance(value, bytes) else value or ""


class _Device(NamedTuple):
    uuid: str
    handle: Any
    # The whole GPU's handle. It differs for a MIG instance.
    gpu: Any


class Nvml:
    def __init__(self) -> None:
        self.problem: str | None = None
        self._devices: list[_Device] = []
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self.problem = str(error)
            return
        for gpu in filter(None, (_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count))):
            for handle in _mig_instances(gpu) or [gpu]:
                self._devices.append(_Device(_text(_ask(pynvml.nvmlDeviceGetUUID, handle)), handle, gpu))

    def physical_gpus(self) -> list[PhysicalGpu]:
        """Return the GPUs in NVML's order, which need not be CUDA's. A GPU's MIG instances take its place."""
        return [self._describe(device) for device in self._devices]

    def _describe(self, device: _Device) -> PhysicalGpu:
        memory = _memory(device.handle)
        links = {other.uuid: _has_nvlink(device, other) for other in self._devices if other.uuid != device.uuid}
        return PhysicalGpu(
            uuid=device.uuid,
            name=_text(_ask(pynvml.nvmlDeviceGetName, device.handle)),
            capability=_ask(pynvml.nvmlDeviceGetCudaComputeCapability, device.gpu),
            total_bytes=memory and memory.total - getattr(memory, "reserved", 0),
            free_bytes=memory and memory.free,
            used_bytes=memory and memory.used,
            jobs=len(_ask(pynvml.nvmlDeviceGetComputeRunningProcesses, device.handle) or ()),
            nvlinks={uuid: is_linked for uuid, is_linked in links.items() if is_linked is not None},
        )

    def sample(self, our_pids: Collection[int]) -> dict[str, NvmlSample]:
        samples = {}
        for uuid, handle, _ in self._devices:
            if uuid not in samples and (memory := _memory(handle)) is not None:
                samples[uuid] = NvmlSample(time.time(), memory.used, _used_by_others(handle, our_pids))
        return samples


def _mig_instances(gpu: Any) -> list[Any]:
    places = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0)
    return list(filter(None, (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, place) for place in places)))


def _has_nvlink(first: _Device, second: _Device) -> bool | None:
    """Return whether NVLink joins two GPUs, directly or through an NVSwitch."""
    status = _ask(pynvml.nvmlDeviceGetP2PStatus, first.handle, second.handle, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    return None if status is None else bool(status == pynvml.NVML_P2P_STATUS_OK)


def _memory(handle: Any) -> Any:
    """Return NVML's memory info. Its second version leaves the driver's reserve out of `used`, as nvidia-smi does."""
    newer = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, version=pynvml.nvmlMemory_v2)
    return newer or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)


def _used_by_others(handle: Any, our_pids: Collection[int]) -> int | None:
    """Return other processes' bytes, or None unless ours are listed too: in a container the ids may be the host's."""
    jobs = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
    if not any(job.pid in our_pids for job in jobs) or any(job.usedGpuMemory is None for job in jobs):
        return None
    displays = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or ()
    others = {job.pid: job.usedGpuMemory or 0 for job in (*jobs, *displays) if job.pid not in our_pids}
    return sum(others.values())


@dataclass
class Sampler:
    """Samples each physical GPU's used memory from a thread, while the script runs."""

    nvml: Nvml
    our_pids: set[int] = field(default_factory=set)
    usage: dict[str, NvmlUsage] = field(default_factory=dict)

    def __enter__(self) -> Sampler:
        for uuid, sample in self.nvml.sample(()).items():
            self.usage[uuid] = NvmlUsage(sample.used_bytes, sample, deque([sample], _MAX_SAMPLES))
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join(timeout=5)

    def _follow(self) -> None:
        while self.usage and not self._done.wait(_SECONDS_BETWEEN_SAMPLES):
            for uuid, sample in self.nvml.sample(self.our_pids).items():
                if uuid in self.usage:
                    self.usage[uuid].add(sample)
