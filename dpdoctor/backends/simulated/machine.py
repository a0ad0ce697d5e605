"""The simulated machine: its GPUs, their memory, and the events that the tracker reads."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from dpdoctor.backends.allocator_settings import AllocatorSettings
from dpdoctor.backends.base import Allocation, MemoryEvent, Release
from dpdoctor.backends.collectives import CollectiveObserver
from dpdoctor.backends.simulated import allocator
from dpdoctor.backends.simulated.clock import Clock
from dpdoctor.backends.simulated.current_streams import CurrentStreams
from dpdoctor.backends.simulated.late_frees import LateFrees
from dpdoctor.backends.simulated.visibility import visible_gpus
from dpdoctor.compat import frames
from dpdoctor.hardware.costs import CostModel
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.hardware.links import LINKS
from dpdoctor.record.basics import Shape, Site
from dpdoctor.record.exchange import Settings
from dpdoctor.record.trace import Context, Guess, GuessKind, OutOfMemory, ScriptError
from dpdoctor.units import GIB, MIB

if TYPE_CHECKING:
    from dpdoctor.backends.simulated.values.contents import Piece

# A made-up address is a storage's number, shifted by this much, plus an offset.
OFFSET_BITS = 40
_MAX_NUMBERS = 1 << 22
_MAX_GUESSES = 100
_MAX_LENGTHS = 2000


class NotSimulated(NotImplementedError):
    """The script did something valid that virtual GPUs cannot do."""


@dataclass(eq=False, slots=True)
class Storage:
    number: int
    device: int
    size: int
    block: allocator.Block | None
    # Of the tensor that it was made for.
    shape: Shape | None = None
    pieces: tuple[Piece, ...] = ()
    # The streams, other than its block's own, that `record_stream` was told of.
    used_on: frozenset[int] = frozenset()
    # Keeps alive the weak reference whose callback frees this.
    watcher: Any = None

    @property
    def address(self) -> int:
        return self.number << OFFSET_BITS


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.counts = True


class Machine:
    """The state of the virtual GPUs. There is one, `machine`, because a process has one table of kernels."""

    # Set before the first process group is made.
    collective_observer: CollectiveObserver

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        model = MODELS[settings.gpu_model]
        self.model = dataclasses.replace(model, name=settings.unlisted_gpu or model.name)
        self.costs = CostModel(self.model, LINKS[settings.link], settings.calibration)
        self.streams = CurrentStreams(self.wait_for_stream)
        self.clock = Clock(self.streams.on, self.costs.host)
        self.thread = _ThreadState()
        self.allocators: list[allocator.Allocator] = []
        # By device, from the first `record_stream` there.
        self.late_frees: dict[int, LateFrees] = {}
        self.storages: dict[int, Storage] = {}
        self.dying: deque[Storage] = deque()
        self.guesses: dict[tuple[str, str, Site | None], Guess] = {}
        # By device: the range of the peak with cudnn.benchmark's trials.
        self.benchmark_peaks: dict[int, tuple[int, int]] = {}
        # By device. A process has one on each GPU that it has used in any way.
        self.contexts: dict[int, Context] = {}
        # The ops that have run. CUDA loads a kernel when it is first used.
        self.kernels_loaded: set[str] = set()
        # By device: the size of DDP's first bucket if it outlived the rebuild, and the peak when it was freed.
        self.late_buckets: dict[int, tuple[int, int]] = {}
        self.out_of_memory: OutOfMemory | None = None
        self.unsupported: ScriptError | None = None
        self.started = self.in_bad_fork = False
        self.last_moment = 0
        self._gpus: list[int] | None = None
        self._events: list[MemoryEvent] = []
        self._last_number = 0
        self._awaiting_length: Guess | None = None
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self.in_bad_fork = self.started

    # Devices

    def visible_gpus(self, start_driver: bool = False) -> list[int]:
        """Return the visible GPUs. As on CUDA, CUDA_VISIBLE_DEVICES is last read when the driver starts."""
        if self._gpus is not None:
            return self._gpus
        gpus = visible_gpus(self.settings, os.environ.get("CUDA_VISIBLE_DEVICES"))
        if start_driver:
            self._gpus = gpus
        return gpus

    def start(self) -> None:
        if self.started:
            return
        gpus = self.visible_gpus(start_driver=True)
        if not gpus:
            raise RuntimeError("No CUDA GPUs are available")
        settings = AllocatorSettings.from_environment()
        self.allocators = [
            allocator.Allocator(self.limit(index, settings.memory_fraction), settings) for index in range(len(gpus))
        ]
        self.started = True

    def capacity(self, device: int) -> int:
        """Return the bytes that the allocator may take."""
        limits = self.settings.limits
        if limits:
            return limits[min(device, len(limits) - 1)]
        return self.model.memory_bytes - self.model.context_bytes

    def total_memory(self, device: int) -> int:
        return self.capacity(device) + self.model.context_bytes

    def limit(self, device: int, fraction: float) -> int | None:
        """Return the bytes that the allocator may take when the script allows it this fraction of the GPU."""
        if self.settings.unlimited:
            return None
        return min(self.capacity(device), int(fraction * self.total_memory(device)))

    def resolve_device(self, device: int | None) -> int:
        """Start CUDA, and return a valid device index. A missing or negative one means the current device."""
        if not self.started or self.in_bad_fork:
            torch.cuda._lazy_init()
        if device is None or device < 0:
            return self.thread.device
        if device >= len(self.allocators):
            raise torch.AcceleratorError("CUDA error: invalid device ordinal")
        return device

    def open_context(self, device: int | None, cause: str) -> int:
        """Do as `resolve_device`, for a call that gives the process a CUDA context on that device."""
        device = self.resolve_device(device)
        if device not in self.contexts:
            self.contexts[device] = Context(device, cause, frames.user_site())
        return device

    def open_context_for_nccl(self, device: int | None, cause: str) -> int:
        """Do as `open_context`, but leave `torch.cuda.is_initialized()` as it is, since NCCL starts CUDA from C++.

        While that is false, a `DeviceMesh` makes the GPU of `LOCAL_RANK` the current one.
        """
        index = device or 0
        if self.started or not 0 <= index < len(self.visible_gpus(start_driver=True)):
            return self.open_context(device, cause)
        self.contexts.setdefault(index, Context(index, cause, frames.user_site()))
        return index

    def wait_for_stream(self, device: int, stream: int, other: int) -> None:
        self.clock.hold_back(device, stream, self.clock.mark(device, other))

    # Memory

    def moment(self) -> int:
        with self._lock:
            self.collect()
            self.last_moment += 1
            return self.last_moment

    def allocate(self, device: int, size: int, shape: Shape | None = None, role: str | None = None) -> Storage:
        with self._lock:
            moment = self.moment()
            number = self._unused_number()
            self._note_guessed_length(shape)
            storage = Storage(number, device, size, None, shape)
            if size and self.thread.counts:
                self.open_context(device, "a tensor")
                stream = self.streams.on(device)
                try:
                    block = self.allocators[device].allocate(size, stream)
                except allocator.Full as full:
                    self.out_of_memory = OutOfMemory(device, full.size, frames.user_site())
                    raise torch.OutOfMemoryError(self._out_of_memory_message(device, full.size)) from None
                if device in self.late_frees:
                    self.late_frees[device].allocate(number, size, stream)
                storage.block, site = block, frames.user_site()
                self._events.append(Allocation(moment, device, storage.address, block.size, size, site, shape, role))
            self.storages[number] = storage
            return storage

    def _unused_number(self) -> int:
        while True:
            self._last_number = self._last_number % _MAX_NUMBERS + 1
            if self._last_number not in self.storages:
                return self._last_number

    def collect(self) -> None:
        """Free the storages that have died. Weak references' callbacks run at any time, so they only queue them."""
        with self._lock:
            while self.dying:
                storage = self.dying.popleft()
                del self.storages[storage.number]
                storage.watcher, storage.pieces = None, ()
                if storage.block is not None:
                    self.allocators[storage.device].free(storage.block)
                    if storage.device in self.late_frees:
                        self.late_frees[storage.device].free(storage.number, storage.device, storage.used_on)
                    self.last_moment += 1
                    self._events.append(Release(self.last_moment, storage.device, storage.address))

    def record_stream(self, storage: Storage, stream: int) -> None:
        if storage.block is None or stream == storage.block.pool[0]:
            return
        with self._lock:
            if (device := storage.device) not in self.late_frees:
                in_use = {s.number: s.block for s in self.storages.values() if s.device == device and s.block}
                self.late_frees[device] = LateFrees(self.allocators[device], in_use, self.clock)
            storage.used_on |= {stream}

    def empty_cache(self) -> None:
        with self._lock:
            self.collect()
            for memory in self.allocators:
                memory.empty_cache()
            for late in self.late_frees.values():
                late.empty_cache()

    @contextlib.contextmanager
    def scratch(self, device: int, *sizes: int) -> Iterator[None]:
        """Allocate memory that a kernel holds only while it runs."""
        held = []
        try:
            for size in sizes:
                if size:
                    held.append(self.allocate(device, size, role="workspace"))
            yield
        finally:
            self.dying.extend(reversed(held))

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Run ops only for their values. They take no memory and no time."""
        counted = self.thread.counts, self.clock
        self.thread.counts, self.clock = False, Clock()
        try:
            yield
        finally:
            self.thread.counts, self.clock = counted

    def use_briefly(self, device: int, *sizes: int) -> None:
        if any(sizes):
            with self.scratch(device, *sizes):
                pass

    def take_events(self) -> list[MemoryEvent]:
        with self._lock:
            self.collect()
            events, self._events = self._events, []
            return events

    def _out_of_memory_message(self, device: int, size: int) -> str:
        memory = self.allocators[device]
        free = self.capacity(device) - memory.reserved.current
        return (
            f"CUDA out of memory. Tried to allocate {_as_torch_prints(size)}. GPU {device} has a total capacity "
            f"of {_as_torch_prints(self.total_memory(device))} of which {_as_torch_prints(free)} is free. Of the "
            f"allocated memory {_as_torch_prints(memory.allocated.current)} is allocated by PyTorch, and "
            f"{_as_torch_prints(memory.reserved.current - memory.allocated.current)} is reserved by PyTorch but "
            "unallocated."
        )

    # What the report must say about the prediction

    def guess(self, kind: GuessKind, detail: str) -> Guess | None:
        # SyncBatchNorm drops the ranks with no samples, by true counts that share a tensor with its statistics.
        if kind == "shape" and "torch.nn.modules._functions" in frames.calling_libraries():
            return None
        site = frames.user_site()
        if (kind, detail, site) in self.guesses:
            self.guesses[kind, detail, site].count += 1
        elif sum(key[0] == kind for key in self.guesses) < _MAX_GUESSES:
            self.guesses[kind, detail, site] = Guess(kind, detail, site)
        if kind == "shape":
            self._awaiting_length = self.guesses.get((kind, detail, site))
        return self.guesses.get((kind, detail, site))

    def guess_selection(self, op: str, candidates: int) -> None:
        """Record that made-up values decide how many of `candidates` rows the op's result has."""
        self.guess("shape", op)
        if guess := self._awaiting_length:
            guess.candidates += candidates
            guess.most_candidates = max(guess.most_candidates, candidates)

    def _note_guessed_length(self, shape: Shape | None) -> None:
        """Record the length of a guessed shape: the first axis of the first tensor that is made after the guess."""
        if self._awaiting_length is not None and shape is not None and shape.sizes:
            self._awaiting_length.chosen += shape.sizes[0]
            lengths, self._awaiting_length = self._awaiting_length.lengths, None
            if len(lengths) < _MAX_LENGTHS and shape.sizes[0] not in lengths:
                lengths.append(shape.sizes[0])

    def unmodelled(self, op: str, tensors: Iterable[torch.Tensor]) -> None:
        """Record that the op's kernel takes memory by no known rule, if its tensors are large enough to matter."""
        if any(tensor.numel() * tensor.element_size() >= MIB for tensor in tensors):
            self.guess("kernel", op)

    def refuse(self, what: str, reason: str) -> NoReturn:
        message = f"dpdoctor cannot simulate {what}: {reason}."
        file, line = frames.user_site() or (None, None)
        self.unsupported = ScriptError(NotSimulated.__name__, message, file, line)
        raise NotSimulated(message)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _as_torch_prints(size: int) -> str:
    return f"{size / GIB:.2f} GiB" if size > GIB else f"{size / MIB:.2f} MiB"


machine = Machine()
