"""NCCL process groups for virtual GPUs. DDP's own reducer runs on top of them.

Every collective waits for its peers. Large float tensors are gradients and weights, whose values no one needs, so
they only cost time. The values of everything else really travel, over gloo.
"""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from dpdoctor.backends.collectives import CollectiveCall
from dpdoctor.backends.simulated import nccl_errors, nccl_streams, peers
from dpdoctor.backends.simulated.kernels.copies import copy_values
from dpdoctor.backends.simulated.kernels.registry import library
from dpdoctor.backends.simulated.machine import in_backward, machine
from dpdoctor.backends.simulated.tensors import CPU
from dpdoctor.backends.simulated.values import lazy
from dpdoctor.backends.simulated.values.contents import Repeating, View, write
from dpdoctor.backends.simulated.watchdog import HeldWork, Watchdog
from dpdoctor.backends.simulated.world import absent_peers
from dpdoctor.backends.tensors import size_of
from dpdoctor.compat.patch import replace, wrap

Tensor = torch.Tensor

_MAX_FLOATS_THAT_TRAVEL = 1 << 16
_MAX_FLOATS_GATHERED = 1 << 19
_SECONDS_AT_EXIT = 10


def _finished(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _flat(tensors: list[Tensor]) -> list[Tensor]:
    """Return views with one dimension. Gloo compares shapes, and NCCL only sizes."""
    return [tensor.view(-1) for tensor in tensors]


def _fill_like(part: Tensor, whole: Tensor) -> None:
    """Give a gathered tensor values like those of this rank's part, at a cost that does not grow with the ranks."""
    view = View(part)
    write(whole, Repeating(whole.dtype, lambda _: view.sample(), False, view.fingerprint, view.depth))


class VirtualGroup(dist.ProcessGroup):
    def __init__(self, store: Any, rank: int, size: int, timeout: Any) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        with nccl_errors.connecting():
            self._gloo: Any = absent_peers.connect(dist.PrefixStore("values/", store), rank, size, timeout)  # type: ignore[attr-defined]
        self._name = self._description = ""
        # The script asked for gloo, which also takes tensors on the host.
        self.takes_cpu_tensors = False
        # The `device_id` that it was given. That does not become the current device.
        self.device: int | None = None
        self._watchdog = Watchdog()
        self._stream = nccl_streams.GroupStream()
        self._under_way: list[peers.Meeting] = []

    def getBackendName(self) -> str:
        return "nccl"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    @property
    def _device_types(self) -> list[torch.device]:
        return [CPU, torch.device("cuda")] if self.takes_cpu_tensors else [torch.device("cuda")]

    def _exchange(
        self,
        call: CollectiveCall,
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        run: Callable[..., Any],
        is_held: bool = False,
    ) -> Any:
        """Simulate a collective. `run` performs it on CPU copies of `results` and `inputs`.

        `is_held` marks an asynchronous all-reduce in a backward pass.
        """
        nccl_errors.check(call)
        self._watchdog.reap()
        tensors = [*results, *inputs]
        on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
        machine.collective_observer.issuing(call)
        awaited = self._stream.run(call, on_gpu[0].get_device(), is_held) if on_gpu else None
        # Only the script's own calls with `async_op=True`. DDP and Join leave the wait to C++, which cannot reach ours.
        entry = call.logged
        is_asynchronous = entry is not None and entry.purpose == "script" and bool(entry.function) and not entry.blocks
        if not is_asynchronous:
            self.finish()
        # The ranks vote, since one that has joined reduces its gradients outside a backward pass.
        is_bulk = bool(on_gpu) and self._is_bulk(inputs or results, results)
        read = [] if is_bulk else [lazy.read(tensor) if tensor.is_cuda else (tensor, True) for tensor in tensors]
        with lazy.on_cpu():
            copies = [values.detach().clone(memory_format=torch.contiguous_format) for values, _ in read]

        def complete(were_sent: bool) -> list[Tensor]:
            self._under_way = [found for found in self._under_way if found.is_pending]
            for place, result in enumerate(results):
                if not were_sent:
                    if call.kind == "all_gather" and result.shape == inputs[0].shape:
                        copy_values(inputs[0], result)
                    elif call.kind == "all_gather" and call.is_joined:
                        _fill_like(inputs[0], result)
                    lazy.mark_inexact(result)
                elif result.is_cuda:
                    lazy.upload(result, copies[place], all(exact for _, exact in read))
                else:
                    result.detach().copy_(copies[place])
            return list(results)

        count = len(results)
        meeting = peers.Meeting(self._gloo, call, is_bulk, lambda: run(copies[:count], copies[count:]).wait(), complete)
        if is_asynchronous:
            meeting.start(self._under_way[-1].thread if self._under_way else None)
            self._under_way.append(meeting)
        work = meeting if is_asynchronous else _finished(meeting.result())
        machine.collective_observer.issued(call)
        work = HeldWork(work, self._watchdog, results) if is_held else work
        return nccl_streams.AwaitedWork(work, awaited) if awaited else work

    def finish(self) -> None:
        """Wait for the collectives that were issued with `async_op=True`."""
        while self._under_way:
            self._under_way.pop(0).wait()

    def let_threads_end(self) -> None:
        """Give the collectives that the script never waited for some time, as their peers may still need them."""
        if self._under_way and (thread := self._under_way[-1].thread):
            thread.join(_SECONDS_AT_EXIT)

    @staticmethod
    def _is_bulk(tensors: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
        """Return whether only the cost of sending is simulated, and not the values."""
        large = sum(tensor.numel() for tensor in tensors) > _MAX_FLOATS_THAT_TRAVEL or in_backward()
        large = large or sum(result.numel() for result in results) > _MAX_FLOATS_GATHERED
        return large and tensors[0].is_floating_point() and not machine.settings.real_values

    def _joined(self, parts: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        """Allocate the one tensor through which NCCL sends a list of equal parts."""
        if self.takes_cpu_tensors or not parts or not all(p.is_cuda and p.shape == parts[0].shape for p in parts):
            return contextlib.nullcontext()
        return machine.scratch(parts[0].get_device(), len(parts) * size_of(parts[0]))

    def _reduce_on_cpu(self, tensors: list[Tensor], operation: Any) -> Any:
        averages = operation == dist.ReduceOp.AVG
        for tensor in tensors:
            self._gloo.allreduce(tensor, dist.ReduceOp.SUM if averages else operation).wait()
            if averages:
                tensor.copy_(tensor / self.size())
        return _finished(tensors)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if is_held := in_backward() and getattr(opts, "asyncOp", True):
            self._watchdog.hold(tensors)
        operation = getattr(opts, "reduceOp", opts) or dist.ReduceOp.SUM
        call = CollectiveCall("all_reduce", self, tensors, tensors, operation)
        return self._exchange(call, tensors, [], lambda copies, _: self._reduce_on_cpu(copies, operation), is_held)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        is_root = self.rank() == opts.rootRank
        results, inputs = tensors * is_root, tensors * (not is_root)
        call = CollectiveCall("reduce", self, tensors, tensors, opts.reduceOp, opts.rootRank)
        return self._exchange(call, results, inputs, lambda a, b: self._reduce_on_cpu([*a, *b], opts.reduceOp))

    def broadcast(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        call = CollectiveCall("broadcast", self, tensors, tensors, peer=opts.rootRank)
        return self._exchange(call, tensors, [], lambda copies, _: self._gloo.broadcast(copies[0], opts.rootRank))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        def run(results: list[Tensor], given: list[Tensor]) -> Any:
            results[self.rank()].copy_(given[0].view(results[self.rank()].shape))
            absent_peers.share_parts(self._gloo, results)
            return _finished(results)

        with self._joined(outputs[0]):
            return self._exchange(CollectiveCall("all_gather", self, inputs, outputs[0]), outputs[0], inputs, run)

    def _allgather_base(self, output: Tensor, source: Tensor, opts: Any = None) -> Any:
        def run(results: list[Tensor], given: list[Tensor]) -> Any:
            parts = list(results[0].view(self.size(), source.numel()))
            parts[self.rank()].copy_(given[0].view(-1))
            absent_peers.share_parts(self._gloo, parts)
            return _finished(results)

        call = CollectiveCall("all_gather", self, [source], [output], is_joined=True)
        return self._exchange(call, [output], [source], run)

    all_gather_single = _allgather_base  # type: ignore[assignment]

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        def run(results: list[Tensor], given: list[Tensor]) -> Any:
            return self._gloo.gather([_flat(results)] if results else [], _flat(given), opts)

        call = CollectiveCall("gather", self, inputs, outputs[0] if outputs else [], peer=opts.rootRank)
        return self._exchange(call, call.outputs, inputs, run)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        call = CollectiveCall("scatter", self, inputs[0] if inputs else [], outputs, peer=opts.rootRank)
        given = [lazy.read(tensor)[0].contiguous() if tensor.is_cuda else tensor for tensor in call.inputs]
        return self._exchange(
            call,
            outputs,
            [],
            lambda results, _: self._gloo.scatter(_flat(results), [_flat(given)] if given else [], opts),
        )

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        def run(results: list[Tensor], given: list[Tensor]) -> Any:
            done = self._reduce_on_cpu(given, opts.reduceOp)
            results[0].copy_(given[self.rank()].view(results[0].shape))
            return done

        call = CollectiveCall("reduce_scatter", self, inputs[0], outputs, opts.reduceOp)
        with self._joined(inputs[0]):
            return self._exchange(call, outputs, inputs[0], run)

    def _reduce_scatter_base(self, output: Tensor, source: Tensor, opts: Any) -> Any:
        def run(results: list[Tensor], given: list[Tensor]) -> Any:
            done = self._reduce_on_cpu(given, opts.reduceOp)
            results[0].copy_(given[0].view(self.size(), *output.shape)[self.rank()])
            return done

        call = CollectiveCall("reduce_scatter", self, [source], [output], opts.reduceOp, is_joined=True)
        return self._exchange(call, [output], [source], run)

    reduce_scatter_single = _reduce_scatter_base  # type: ignore[assignment]

    # The functional collectives, and so DTensor, come through these two.
    def allgather_into_tensor_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for output, source in zip(outputs, inputs, strict=True):
            self._allgather_base(output, source, opts)
        return _finished(list(outputs))

    def reduce_scatter_tensor_coalesced(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        for output, source in zip(outputs, inputs, strict=True):
            self._reduce_scatter_base(output, source, opts)
        return _finished(list(outputs))

    all_gather_single_coalesced = allgather_into_tensor_coalesced  # type: ignore[assignment]
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced  # type: ignore[assignment]

    def alltoall_base(self, output: Tensor, source: Tensor, *splits: Any) -> Any:
        call = CollectiveCall("all_to_all", self, [source], [output])
        return self._exchange(call, [output], [source], lambda a, b: self._gloo.alltoall_base(*a, *b, *splits))

    all_to_all_single = alltoall_base  # type: ignore[assignment]

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        def run(results: list[Tensor], given: list[Tensor]) -> Any:
            sizes = [[part.numel() for part in parts] for parts in (results, given)]
            received = results[0].new_empty(sum(sizes[0]))
            self._gloo.alltoall_base(received, torch.cat(_flat(given)), *sizes).wait()
            for result, values in zip(_flat(results), received.split(sizes[0]), strict=True):
                result.copy_(values)
            return _finished(results)

        return self._exchange(CollectiveCall("all_to_all", self, inputs, outputs), outputs, inputs, run)

    def send(self, tensors: Any, peer: int, tag: int) -> Any:
        call = CollectiveCall("send", self, inputs=tensors, peer=peer, tag=tag)
        sent = [tensor.detach().cpu().contiguous() for tensor in tensors]
        return peers.Transfer(call, functools.partial(self._gloo.send, sent), lambda: None)

    def recv(self, tensors: Any, peer: int, tag: int) -> Any:
        received = [torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU) for tensor in tensors]

        def complete() -> None:
            for tensor, values in zip(tensors, received, strict=True):
                tensor.detach().copy_(values)

        call = CollectiveCall("recv", self, outputs=tensors, peer=peer, tag=tag)
        return peers.Transfer(call, functools.partial(self._gloo.recv, received), complete)

    def barrier(self, opts: Any = None) -> Any:
        if not self.takes_cpu_tensors:
            machine.open_context_for_nccl(next(iter(getattr(opts, "device_ids", ())), self.device), "barrier()")
        return self._exchange(CollectiveCall("barrier", self), [], [], lambda *_: _finished([]))

    def monitored_barrier(self, *args: Any, **kwargs: Any) -> None:
        self.barrier().wait()


def _groups() -> list[VirtualGroup]:
    return [group for group in dist.distributed_c10d._world.pg_map if isinstance(group, VirtualGroup)]


@functools.cache
def _let_the_reducer_pin_memory() -> None:
    """Fake the pinned memory that DDP's reducer asks C++ for when it looks for unused parameters."""
    op = torch.ops.aten.empty_strided.default
    make = torch.library.get_kernel(op, "CPU")

    def unpinned(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return make.call_boxed(keys, *args, **{**kwargs, "pin_memory": False})

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library("aten").impl(op, unpinned, "CPU", with_keyset=True)
    # It then checks that it got some. Scripts ask through `Tensor.is_pinned`, which the facade answers.
    library("aten").impl("is_pinned", lambda tensor, device=None: in_backward(), "CPU")


def install() -> None:
    c10d: Any = dist.distributed_c10d
    dist.Backend.register_backend("dpdoctor", VirtualGroup, devices=["cuda", "cpu"])
    # A build without NCCL leaves this as None, and warns when a script asks for NCCL.
    replace(c10d, "default_pg_nccl_timeout", datetime.timedelta(minutes=10))
    # It would warn that it has no timer for this backend.
    wrap(torch._C._distributed_c10d.Logger, "set_runtime_stats_and_log")(lambda *_: None)
    # Scripts and frameworks choose their backend by it.
    wrap(c10d, "is_nccl_available", dist)(lambda _: True)
    # The flight recorder of torch 2.16 needs a C++ backend behind the group.
    wrap(c10d, "_maybe_attach_flight_recorder")(lambda *_: None)

    # Newer releases ask the group's C++ backend whether it can coalesce, and it has none.
    @wrap(c10d, "batch_isend_irecv", dist)
    def one_at_a_time(original: Any, /, p2p_op_list: Any) -> Any:
        """Issue the transfers one by one."""
        undo = replace(VirtualGroup, "_get_backend", lambda group, device: None)
        try:
            return original(p2p_op_list)
        finally:
            undo()

    # DDP's reducer waits for its buckets in C++, when the backward pass is over.
    wrap(torch.autograd.graph, "_engine_run_backward", torch.autograd)(nccl_streams.then_wait_for_gradients)

    # Only when a reducer needs it, since it slows every allocation on the host.
    @wrap(torch.nn.parallel.DistributedDataParallel, "__init__")
    def build(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        if wrapper.find_unused_parameters or wrapper.static_graph:
            _let_the_reducer_pin_memory()

    def after_collectives(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # While an error unwinds the script, the peers may never come.
        for group in _groups() if sys.exc_info()[1] is None else ():
            group.finish()
        return original(*args, **kwargs)

    # A script may wait for its collectives by waiting for the GPU, or leave that to the group's end.
    wrap(torch.cuda, "synchronize")(after_collectives)
    wrap(c10d, "destroy_process_group", dist)(after_collectives)

    @atexit.register
    def at_exit() -> None:
        for group in _groups():
            group.let_threads_end()

    # Every group is made here. Above it the script's own name for the backend stands, and it sees that.
    @wrap(c10d, "_new_process_group_helper")
    def new_group(original: Any, size: int, rank: int, ranks: Any, backend: Any, /, *args: Any, **kwargs: Any) -> Any:
        device, kwargs["device_id"] = kwargs.get("device_id"), None
        group, store = original(size, rank, ranks, dist.Backend("dpdoctor"), *args, **kwargs)
        if group in c10d._world.pg_map:
            group.takes_cpu_tensors = "gloo" in backend
            group.device = device and machine.open_context_for_nccl(device.index, "init_process_group()")
            c10d._world.pg_map[group] = ("nccl" if backend == "undefined" else backend), store
        return group, store
