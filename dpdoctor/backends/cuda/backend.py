"""The backend for real GPUs."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dpdoctor.backends.allocator_settings import caching_is_off
from dpdoctor.backends.base import Allocation, MemoryEvent, Reading, RoleTag, Stamp
from dpdoctor.backends.collectives import CollectiveObserver
from dpdoctor.backends.cuda.clocks import Clocks
from dpdoctor.backends.cuda.collectives import watch_collectives
from dpdoctor.backends.cuda.history import History, settings_in
from dpdoctor.backends.cuda.uuids import device_uuid
from dpdoctor.backends.repeats import Readdressing
from dpdoctor.compat import frames
from dpdoctor.compat.patch import wrap
from dpdoctor.record.exchange import Settings, release_of
from dpdoctor.record.trace import Gpu, OutOfMemory, Trace

# For each device, between two drains.
_MAX_HISTORY_ENTRIES = 1_000_000
# Long enough for the launcher to sample NVML a few times while the reserved bytes stand still.
_SETTLING_SECONDS = 0.08


class CudaBackend:
    def __init__(self, settings: Settings) -> None:
        self.started = False
        self._limits = settings.limits
        self._with_stacks = True
        self._has_history = True
        self._histories: dict[int, History] = {}
        self._clocks = Clocks()
        self._totals_at_resuming: list[tuple[int, ...]] = []
        self._has_skipped = False
        self._readdressing: Readdressing = {}
        self._changes_in_pause: list[MemoryEvent] = []
        # By device: the allocator's peak, where it was reached in a pause.
        self._peaks_in_pause: dict[int, int] = {}
        self._peaks: dict[int, Counter[str]] = defaultdict(Counter)
        self._out_of_memory: OutOfMemory | None = None
        self._broken = False
        # CUDA graphs that outlive the tracker hold the addresses of cuBLAS's workspaces.
        self.graphs_may_run = False
        # Not before: starting CUDA would fix CUDA_VISIBLE_DEVICES before the script has set it.
        torch.cuda._lazy_call(self._start)
        # A script that resets the peaks for its own report would lose ours.
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            wrap(torch._C, name)(self._keep_peaks_then_reset)

    def _start(self) -> None:
        self.started = True
        # Only torch's native allocator keeps a history, or tells an observer when memory runs out.
        self._has_history = torch.cuda.get_allocator_backend() == "native"
        if self._has_history:
            self._record()
            torch._C._cuda_attach_out_of_memory_observer(self._ran_out)  # type: ignore[attr-defined]
        if self._limits:
            self._set_limits()

    def _set_limits(self) -> None:
        # Before torch 2.10, setting a device's fraction makes it the current one.
        with torch.cuda.device(torch.cuda.current_device()):
            for device in range(torch.cuda.device_count()):
                if (limit := self._limit(device)) is not None:
                    total = torch.cuda.get_device_properties(device).total_memory
                    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)

    def _limit(self, device: int) -> int | None:
        return self._limits[min(device, len(self._limits) - 1)] if self._limits else None

    def _record(self) -> None:
        if self._has_history:
            context: Any = "alloc" if self._with_stacks else None
            torch.cuda.memory._record_memory_history("all", context, "python", _MAX_HISTORY_ENTRIES)

    def _ran_out(self, device: int, requested: int, *sizes: int) -> None:
        self._out_of_memory = OutOfMemory(device, requested, frames.user_site())

    def _keep_peaks_then_reset(self, original: Any, device: int) -> None:
        if self.started and 0 <= device < torch.cuda.device_count():
            self._read_counters(device)
        original(device)

    def _read_counters(self, device: int) -> Counter[str]:
        statistics = torch._C._cuda_memoryStats(device)
        peaks = self._peaks[device]
        for name in ("allocated_bytes", "reserved_bytes"):
            peaks[name] = max(peaks[name], statistics[name]["all"]["peak"])
        peaks["reserved_now"] = statistics["reserved_bytes"]["all"]["current"]
        return peaks

    def watch_collectives(self, observer: CollectiveObserver) -> None:
        self._collective_kernels = watch_collectives(observer)

    def moment(self) -> int:
        # The history's entries carry the same clock.
        return time.time_ns() // 1000

    def stamp(self) -> Stamp:
        try:
            marks = self._clocks.host_only() if self._broken else self._clocks.mark()
        except RuntimeError:
            # After a device-side assert every call fails, and the script should be the one to meet that.
            self._broken, marks = True, self._clocks.host_only()
        return Stamp(self.moment(), marks)

    def read(self, stamps: Sequence[Stamp]) -> list[Reading]:
        try:
            return [self._clocks.read(stamp.clocks) for stamp in stamps]
        except RuntimeError:
            self._broken = True
            return [Reading(stamp.clocks.host, {}) for stamp in stamps]

    def waited(self, seconds: float) -> None:
        """Do nothing, since real clocks have counted the time already."""

    def drain(self, last: bool) -> list[MemoryEvent]:
        if not self.started or not self._has_history:
            return []
        snapshot = _snapshot()
        self._clear_history()
        events, self._changes_in_pause = [*self._changes_in_pause, *self._events_in(snapshot)], []
        if last:
            events += self._find_cublas_workspaces()
            time.sleep(_SETTLING_SECONDS)
        return events

    def _events_in(self, snapshot: Any) -> list[MemoryEvent]:
        events: list[MemoryEvent] = []
        for device, entries in enumerate(snapshot["device_traces"]):
            history = self._histories.setdefault(device, History(device))
            history.settings = settings_in(snapshot)
            segments = [part for part in snapshot["segments"] if part["device"] == device]
            if self._has_skipped:
                self._readdressing |= {(device, old): new for old, new in history.catch_up(entries, segments).items()}
            events += history.read(entries, torch.backends.cudnn.benchmark)
            events += history.reconcile(segments)
        self._has_skipped = False
        return events

    def _clear_history(self) -> None:
        # Switching it off is what clears it.
        torch.cuda.memory._record_memory_history(None)
        self._record()

    def usage_since_resuming(self) -> object:
        if not self._totals_at_resuming or self._broken or not self._has_history:
            return object()
        usage = []
        for device, (allocations, requested, *levels) in enumerate(self._totals_at_resuming):
            now = self._totals(device)
            if list(now[2:]) != levels:
                return object()
            usage.append((now[0] - allocations, now[1] - requested))
        return usage

    def _totals(self, device: int) -> tuple[int, ...]:
        """Return two counters that only grow, and then the levels that a repeated step leaves unchanged.

        The requested bytes that are held are left out: they include freed blocks that wait for another stream.
        """
        statistics = torch._C._cuda_memoryStats(device)
        blocks, requested, segments = (statistics[name]["all"] for name in ("allocation", "requested_bytes", "segment"))
        peak = max(self._peaks[device]["allocated_bytes"], statistics["allocated_bytes"]["all"]["peak"])
        return (
            blocks["allocated"], requested["allocated"],
            blocks["current"], segments["allocated"], segments["current"], peak,
        )  # fmt: skip

    def skip(self) -> None:
        self._has_skipped = True
        self._clear_history()

    def pause(self, stamps: int) -> None:
        torch.cuda.memory._record_memory_history(None)
        # A job's GPUs wait for each other in every step, so one of them shows the pace of all.
        fullest = sorted(self._devices_in_use(), key=lambda device: self._peaks[device]["allocated_bytes"])[-1:]
        self._clocks.restart(fullest, stretches_ahead=0, at_least=stamps)

    def end_pause(self) -> None:
        self._record()
        self._has_skipped = True
        # A block with no forerunner was most likely made for the call that has ended the pause.
        site, changes = frames.user_site(), self._events_in(_snapshot())
        self._changes_in_pause = [x._replace(site=x.site or site) if isinstance(x, Allocation) else x for x in changes]
        for device, (*_, peak_before) in enumerate(self._totals_at_resuming):
            if (peak := self._read_counters(device)["allocated_bytes"]) > peak_before:
                self._peaks_in_pause[device] = self._histories[device].peak = peak

    def readdressing(self) -> Readdressing:
        taken, self._readdressing = self._readdressing, {}
        return taken

    def _find_cublas_workspaces(self) -> list[RoleTag]:
        """Find cuBLAS's workspaces, which the history does not mark, by clearing them and seeing what is freed."""
        if self._broken or self.graphs_may_run:
            return []
        torch._C._cuda_clearCublasWorkspaces()
        return [
            RoleTag(self.moment(), device, entry["addr"], "workspace")
            for device, entries in enumerate(_snapshot()["device_traces"])
            for entry in entries
            if entry["action"] == "free_requested"
        ]

    def resume(self, with_stacks: bool) -> None:
        self._with_stacks = with_stacks
        if not self.started or self._broken:
            return
        self._record()
        devices = range(torch.cuda.device_count())
        self._totals_at_resuming = [self._totals(device) for device in devices if self._has_history]
        if self._has_skipped:
            # The next step will most likely be skipped too, so the host's clock will do.
            self._clocks.restart([], stretches_ahead=0)
            return
        # Timed steps follow each other with no pause in between.
        self._clocks.restart(self._devices_in_use(), stretches_ahead=1 if with_stacks else 2)

    def _devices_in_use(self) -> list[int]:
        """Return the devices whose clocks are read. An event would give any other a context, and take its memory."""
        return [device for device in range(torch.cuda.device_count()) if self._read_counters(device)["reserved_bytes"]]

    def describe(self, trace: Trace) -> None:
        if not self.started:
            return
        trace.gpus = [self._describe(device) for device in range(torch.cuda.device_count())]
        trace.out_of_memory = self._out_of_memory
        trace.notes += [note for note in self._notes() if note not in trace.notes]

    def _notes(self) -> Iterator[str]:
        if not self._has_history:
            allocator = torch.cuda.get_allocator_backend()
            yield f"The allocator {allocator} keeps no history, so the peaks are not broken down."
        if any(map(self._peaked_in_pause, self._peaks_in_pause)):
            yield (
                "A peak came while dpdoctor's hooks were off to time the steps, so its top is unattributed. "
                "With --steps they stay on."
            )
        if caching_is_off():
            yield "With PYTORCH_NO_CUDA_MEMORY_CACHING set, torch counts no memory. Unset it to measure the peaks."
        if self._limits and release_of(torch.__version__) < (2, 10):
            yield "Before torch 2.10, --gpu-memory makes each process open a CUDA context on every GPU that it sees."

    def _peaked_in_pause(self, device: int) -> bool:
        return self._peaks[device]["allocated_bytes"] == self._peaks_in_pause.get(device)

    def _describe(self, device: int) -> Gpu:
        properties, counters = torch.cuda.get_device_properties(device), self._read_counters(device)
        gpu = Gpu(
            device, device_uuid(device), properties.name, properties.total_memory, (properties.major, properties.minor)
        )
        gpu.peak_allocated_bytes = counters["allocated_bytes"]
        gpu.peak_reserved_bytes, gpu.reserved_bytes = counters["reserved_bytes"], counters["reserved_now"]
        gpu.limit_bytes, gpu.peaked_in_light_step = self._limit(device), self._peaked_in_pause(device)
        history = self._histories.get(device)
        if history is not None and history.saw_trials and history.peak < gpu.peak_allocated_bytes:
            gpu.benchmark_peak_bytes, gpu.peak_allocated_bytes = gpu.peak_allocated_bytes, history.peak
        return gpu


def _snapshot() -> Any:
    """Take the allocator's snapshot, on a thread of its own if one can be started.

    Naming the stacks imports parts of torch that leave reference cycles. Made here, those would hold the script's
    frames, and the tensors in them, until the next collection.
    """
    taken = []
    thread = threading.Thread(target=lambda: taken.append(torch.cuda.memory._snapshot()))
    with contextlib.suppress(RuntimeError):
        thread.start()
        thread.join()
    return taken[0] if taken else torch.cuda.memory._snapshot()
