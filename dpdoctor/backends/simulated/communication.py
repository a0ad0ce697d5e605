"""The C++ behind `torch.nn.parallel.comm`, with the same temporaries, and replica threads run in turn."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn.parallel import comm

from dpdoctor.backends.simulated.kernels.copies import copy_values
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.nccl_streams import nccl_links
from dpdoctor.backends.simulated.tensors import new_like, virtual_device
from dpdoctor.backends.simulated.values import lazy
from dpdoctor.backends.simulated.values.contents import View, write
from dpdoctor.backends.tensors import size_of
from dpdoctor.compat.patch import replace, wrap

Tensor = torch.Tensor

# 2.28.0, packed as torch packs it.
_NCCL_VERSION = 2 << 32 | 28 << 16
_POLL_SECONDS = 0.05
# For a replica that is held by a bare lock, which cannot be told from one long op.
_STALLED_SECONDS = 10.0


def _spend(seconds: float) -> None:
    machine.clock.spend(machine.thread.device, seconds)


def scatter(tensor: Tensor, devices: Sequence[int], sizes: Any, dim: int, streams: Any) -> list[Tensor]:
    if sizes is not None and len(sizes) != len(devices):
        raise RuntimeError(
            "Expected devices and chunk_sizes to be of same length, but got "
            f"len(devices) = {len(devices)} and len(chunk_sizes) = {len(sizes)}"
        )
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split_with_sizes(list(sizes), dim)
    _spend(machine.costs.host.split_tensor * len(chunks))
    placed = []
    for index, (chunk, device) in enumerate(zip(chunks, devices, strict=False)):
        with (streams and streams[index]) or contextlib.nullcontext():
            placed.append(chunk.to(virtual_device(device), non_blocking=True, memory_format=torch.preserve_format))
    return placed


def gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    first = tensors[0]
    for index, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(
                f"Expected all input tensors to be CUDA tensors, but tensor at index {index} has device 'cpu'"
            )
        expected = list(first.shape)
        if tensor.dim() == first.dim():
            expected[dim] = tensor.size(dim)
        if list(tensor.shape) != expected:
            raise RuntimeError(
                f"Input tensor at index {index} has invalid shape {list(tensor.shape)}, but expected {expected}"
            )
    _spend(machine.costs.host.split_tensor * len(tensors))
    sizes, shape = [tensor.size(dim) for tensor in tensors], list(first.shape)
    shape[dim] = sum(sizes)
    channels_last = all(
        t.dim() == 4 and not t.is_contiguous() and t.is_contiguous(memory_format=torch.channels_last) for t in tensors
    )
    whole = torch.empty(
        shape,
        dtype=first.dtype,
        device="cpu" if destination == -1 else virtual_device(machine.resolve_device(destination)),
        memory_format=torch.channels_last if channels_last else torch.contiguous_format,
    )
    for part, tensor in zip(whole.split_with_sizes(sizes, dim), tensors, strict=True):
        part.copy_(tensor, non_blocking=True)
    return whole


def broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    if tensor.is_cpu or tensor.is_sparse or not tensor.is_contiguous():
        return [tensor.to(virtual_device(device)) for device in devices]
    copies = [tensor if device == tensor.get_device() else new_like(tensor, device=device) for device in devices]
    for copy in copies:
        if copy is not tensor:
            copy_values(tensor, copy)
    machine.clock.transfer(list(devices), nccl_links().collective("broadcast", size_of(tensor), len(devices), nodes=1))
    return copies


def _scatter_into(tensor: Tensor, out: Sequence[Tensor], dim: int, streams: Any) -> list[Tensor]:
    chunks = tensor.split_with_sizes([part.size(dim) for part in out], dim)
    return [part.copy_(chunk) for part, chunk in zip(out, chunks, strict=True)]


def _gather_into(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    for part, tensor in zip(out.split_with_sizes([t.size(dim) for t in tensors], dim), tensors, strict=True):
        part.copy_(tensor)
    return out


def _groups(tensors: Sequence[Tensor], limit: int) -> Iterator[list[int]]:
    """Group the indices of `tensors` by type. A group closes after the tensor that takes it past the limit."""
    open_groups: dict[torch.dtype, list[int]] = {}
    filled: dict[torch.dtype, int] = {}
    for place, tensor in enumerate(tensors):
        open_groups.setdefault(tensor.dtype, []).append(place)
        filled[tensor.dtype] = filled.get(tensor.dtype, 0) + size_of(tensor)
        if filled[tensor.dtype] >= limit:
            del filled[tensor.dtype]
            yield open_groups.pop(tensor.dtype)
    yield from open_groups.values()


def broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], limit: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError("All tensors must be on devices[0]")
    copies = [list(tensors) for _ in devices]
    with torch.no_grad():
        for places in _groups(tensors, limit):
            group = [tensors[place] for place in places]
            flats = broadcast(_flatten(group), devices)
            for replica, flat in list(zip(copies, flats, strict=True))[1:]:
                for place, part in zip(places, _unflatten_dense_tensors(flat, group), strict=True):
                    # Not a view in autograd's eyes, so that the copies do not share a version counter.
                    replica[place] = part.data
            del flats
    _spend(machine.costs.host.replicated_tensor * len(tensors) * len(devices))
    return copies


def _flatten(group: list[Tensor]) -> Tensor:
    flat: Tensor = _flatten_dense_tensors(group)
    if len(group) > 1 and all(tensor.is_contiguous() for tensor in group):
        # Each weight keeps its own values, however large the buffer is.
        for tensor, part in zip(group, _unflatten_dense_tensors(flat, group), strict=True):
            write(part, View(tensor))
    return flat


def nccl_reduce(inputs: Sequence[Tensor], output: Tensor, root: int, *unused: Any) -> None:
    work = nccl_links().collective("reduce", size_of(output), len(inputs), nodes=1)
    machine.clock.transfer([tensor.get_device() for tensor in inputs], work)
    lazy.define_gradients([output], lambda *parts: [torch.stack(parts).sum(0)], inputs)


def _reduce_coalesced(original: Any, /, inputs: Sequence[Sequence[Tensor]], *args: Any, **kwargs: Any) -> Any:
    _spend(machine.costs.host.reduced_tensor * sum(map(len, inputs)))
    return original(inputs, *args, **kwargs)


class _ThreadInTurn(threading.Thread):
    """A thread that runs only after the previous one, so runs repeat. It has its own cuBLAS and autocast state."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # `parallel_apply` makes all its threads before it starts one.
        machine.clock.replicas += 1

    def join(self, timeout: float | None = None) -> None:
        super().join(timeout)
        machine.clock.join()

    def start(self) -> None:
        _spend(machine.costs.host.replica_thread)
        super().start()
        place, since = None, time.monotonic()
        super().join(_POLL_SECONDS)
        while self.is_alive():
            now, waits = self._place()
            if now != place:
                place, since = now, time.monotonic()
            elif waits or time.monotonic() - since > _STALLED_SECONDS:
                # It is waiting for the other replicas, as synchronised BatchNorm does.
                return
            super().join(_POLL_SECONDS)

    def _place(self) -> tuple[object, bool]:
        """Return where the thread is, and whether it is waiting there. A thread that is merely slow keeps its turn."""
        frame = sys._current_frames().get(self.ident or 0)
        if frame is None:
            return None, False
        waits = frame.f_code.co_name == "wait" and frame.f_globals is vars(threading)
        return (id(frame.f_code), frame.f_lasti, machine.last_moment), waits


def install() -> None:
    # A CPU build lacks these, and a CUDA build's would call the driver.
    natives = {
        "_scatter": scatter,
        "_scatter_out": _scatter_into,
        "_gather": gather,
        "_gather_out": _gather_into,
        "_broadcast": broadcast,
        "_broadcast_out": lambda tensor, out: [copy.copy_(tensor) for copy in out],
        "_broadcast_coalesced": broadcast_coalesced,
        "_nccl_reduce": nccl_reduce,
        # Its presence is how torch tells that NCCL is there.
        "_nccl_all_reduce": lambda *args: machine.refuse("torch.cuda.nccl.all_reduce", "it has no model"),
        "_nccl_version": lambda: _NCCL_VERSION,
        "_nccl_version_suffix": lambda: b"",
    }
    for name, function in natives.items():
        replace(torch._C, name, function)
    wrap(comm, "reduce_add_coalesced")(_reduce_coalesced)
    # Only the replicas' threads take turns, so only this module's view of `threading` changes.
    in_turn = types.SimpleNamespace(**{**vars(threading), "Thread": _ThreadInTurn})
    replace(sys.modules["torch.nn.parallel.parallel_apply"], "threading", in_turn)
