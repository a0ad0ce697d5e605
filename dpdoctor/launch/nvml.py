"""The one place that talks to NVML. Whatever it cannot tell is None."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pynvml

from dpdoctor.record.cards import Card, CardSample, CardUsage

T = TypeVar("T")

_SECONDS_BETWEEN_SAMPLES = 0.02
_MOST_SAMPLES = 10_000


def _ask(query: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
    try:
        return query(*args, **kwargs)
    except pynvml.NVMLError:
        return None


def _text(value: str | bytes | None) -> str:
    return value.decode() if isinstance(value, bytes) else value or ""


class Nvml:
    def __init__(self) -> None:
        self.problem: str | None = None
        self._handles: list[Any] = []
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self.problem = str(error)
            return
        handles = (_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count))
        self._handles = [handle for handle in handles if handle is not None]
        self._uuids = [_text(_ask(pynvml.nvmlDeviceGetUUID, handle)) for handle in self._handles]

    def cards(self) -> list[Card]:
        """In NVML's order, which need not be CUDA's."""
        cards = []
        for index, handle in enumerate(self._handles):
            memory = _memory(handle)
            cards.append(
                Card(
                    uuid=self._uuids[index],
                    name=_text(_ask(pynvml.nvmlDeviceGetName, handle)),
                    capability=_ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
                    total_bytes=memory and memory.total,
                    free_bytes=memory and memory.free,
                    used_bytes=memory and memory.used,
                    jobs=len(_ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()),
                )
            )
        return cards

    def sample(self, our_pids: Collection[int]) -> dict[str, CardSample]:
        samples = {}
        for index, handle in enumerate(self._handles):
            uuid = self._uuids[index]
            if uuid not in samples and (memory := _memory(handle)) is not None:
                samples[uuid] = CardSample(time.time(), memory.used, _used_by_others(handle, our_pids))
        return samples


def _memory(handle: Any) -> Any:
    """The second version leaves the driver's own reserve out of `used`, as nvidia-smi does."""
    newer = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, version=pynvml.nvmlMemory_v2)
    return newer or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)


def _used_by_others(handle: Any, our_pids: Collection[int]) -> int | None:
    """Known only if ours are among the processes listed: in a container the ids may be the host's."""
    jobs = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
    if not any(job.pid in our_pids for job in jobs) or any(job.usedGpuMemory is None for job in jobs):
        return None
    displays = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or ()
    others = {job.pid: job.usedGpuMemory or 0 for job in (*jobs, *displays) if job.pid not in our_pids}
    return sum(others.values())


@dataclass
class Sampler:
    """Follows each card's used memory from a thread, while the script runs."""

    nvml: Nvml
    our_pids: set[int] = field(default_factory=set)
    usage: dict[str, CardUsage] = field(default_factory=dict)

    def __enter__(self) -> Sampler:
        for uuid, sample in self.nvml.sample(()).items():
            self.usage[uuid] = CardUsage(sample.used_bytes, sample, deque([sample], _MOST_SAMPLES))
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
