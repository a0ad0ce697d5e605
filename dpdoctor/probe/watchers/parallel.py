"""DataParallel's five phases.

The hooks sit on the functions that the class, its subclasses and the functional form all end up in,
and on `torch.nn.parallel.comm` below them, which hand-written wrappers call.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._utils import _get_device_index
from torch.nn.parallel import comm

from dpdoctor.backends.tensors import gpu_of, shape_of, size_of, tensors_in
from dpdoctor.hooks import frames
from dpdoctor.hooks.patch import wrap
from dpdoctor.probe.session import Session
from dpdoctor.probe.watchers.inspection import Inspector
from dpdoctor.probe.watchers.layers import Census, list_layers
from dpdoctor.probe.watchers.module_use import ModuleUse
from dpdoctor.probe.watchers.modules import Modules
from dpdoctor.probe.watchers.wrappers import Wrappers
from dpdoctor.record.trace import Call, Transfer

# From the autograd node of each gathered tensor. Weak, so an entry lives no longer than its graph.
Gathered = weakref.WeakKeyDictionary[Any, tuple[Call, Transfer]]

_MOST_TRANSFERS_IN_A_CALL = 64
_ORDER = ["scatter", "replicate", "apply", "gather"]


class _Passes:
    """Strings the phases together into calls, and records what each one moved."""

    def __init__(
        self, session: Session, wrappers: Wrappers, modules: Modules, inspector: Inspector, use: ModuleUse
    ) -> None:
        self.session, self._wrappers, self._modules = session, wrappers, modules
        self.inspector, self.use = inspector, use
        self.gathered: Gathered = weakref.WeakKeyDictionary()
        self._call = Call(-1, 0, None, False)
        self._done: set[str] = set(_ORDER)
        self._paths: dict[int, str] = {}
        self._counted: set[int] = set()

    @property
    def _is_bystander(self) -> bool:
        """Wrappers inside replicas, and the same functions when the backward pass calls them."""
        return not self.session.active or self.session.within("apply", "backward", "loss-backward")

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[bool]:
        """Yields whether the phase is watched."""
        if self._is_bystander or self.session.current.phase == name:
            yield not self._is_bystander
            return
        self.session.shielded(self._advance)(name)
        with self.session.phase(name, self._call.id):
            try:
                yield True
            except Exception as error:
                self.session.shielded(self.inspector.failed)(name, error)
                raise
            if name in ("apply", "gather"):
                self.session.afterwards("loss", self._call.id)

    def _advance(self, name: str) -> None:
        # Subclasses scatter several times, or replicate first. Only applying ends a call's preparation.
        if name != "gather" and ("apply" in self._done or not self._is_current(name)):
            self.session.driver_thread = threading.get_ident()
            self.session.reach_point()
            self._call = Call(self._call.id + 1, self.session.step, frames.user_site(), torch.is_grad_enabled())
            self._call.stack = frames.user_stack()
            self._call.cudnn_benchmark = bool(torch.backends.cudnn.benchmark)
            self.session.calls.append(self._call)
            self.inspector.begin(self._call)
            self._done = set()
        self._done.add(name)

    def _is_current(self, phase: str) -> bool:
        """A wrapper with one device only scatters. One with several may still have just one chunk to apply."""
        calls = self.session.calls
        goes_on = len(self._call.devices) != 1 or "replicate" in {phase, *self._done}
        return bool(calls) and calls[-1] is self._call and goes_on

    def name_tensors(self, *groups: tuple[str, Any]) -> None:
        self._paths = {id(t): path for prefix, group in groups for path, t in tensors_in(group, prefix)}

    def scattered(self, whole: torch.Tensor, dim: int, chunks: Sequence[torch.Tensor]) -> None:
        self._count_moved(chunks, gpu_of(whole))
        if self.session.current.phase == "scatter":
            self.session.recognise([whole], "input")
            self._call.devices = self._call.devices or [chunk.get_device() for chunk in chunks]
            if len(self._call.inputs) < _MOST_TRANSFERS_IN_A_CALL:
                self._call.inputs.append(_transfer(self._paths.get(id(whole), ""), whole, dim, chunks))

    def replicated(self, module: nn.Module, devices: Sequence[Any]) -> None:
        self._call.devices = [_get_device_index(device, True) for device in devices]
        wrapper = self._wrappers.around(module, self._call.devices)
        self._call.wrapper = wrapper.id
        wrapper.calls += 1
        self.inspector.replicating(module)
        self.use.wrapper_called(module)
        if self._needs_census():
            wrapper.layers = list_layers(module, self._modules)

    def _needs_census(self) -> bool:
        """Layers are counted in a wrapper's first training pass, when lazy and frozen ones are settled."""
        return self._call.wrapper not in self._counted and self._call.with_gradients and not self.session.timed

    def census(self, replicas: Sequence[Any]) -> Census | None:
        wrapper = self._call.wrapper
        if wrapper is None or not self._needs_census():
            return None
        self._counted.add(wrapper)
        modules = [replica for replica in replicas if isinstance(replica, nn.Module)]
        return Census(self.session.trace.wrappers[wrapper].layers, modules)

    def broadcast(self, tensors: Sequence[torch.Tensor], copies: Sequence[Sequence[torch.Tensor]]) -> None:
        size = sum(map(size_of, tensors))
        for copy in copies[1:] if tensors else ():
            self.session.moved(copy[0].get_device(), size)

    def joined(self, chunks: Sequence[torch.Tensor], whole: torch.Tensor) -> None:
        self._count_moved(chunks, gpu_of(whole))

    def returned(self, outputs: Sequence[Any], result: Any, dim: int) -> None:
        shards = [dict(tensors_in(output)) for output in outputs]
        for path, whole in list(tensors_in(result))[:_MOST_TRANSFERS_IN_A_CALL]:
            transfer = _transfer(path, whole, dim, [shard[path] for shard in shards if path in shard])
            self._call.outputs.append(transfer)
            if isinstance(whole.grad_fn, torch.autograd.function.BackwardCFunction):
                self.gathered[whole.grad_fn] = self._call, transfer

    def reduced(self, gradients: Sequence[Sequence[torch.Tensor]], sums: Sequence[torch.Tensor]) -> None:
        for replica in gradients:
            self.session.recognise(replica, "replica-gradient")
            if replica and sums and gpu_of(replica[0]) != gpu_of(sums[0]):
                self.session.moved(replica[0].get_device(), sum(map(size_of, replica)))
        self.session.recognise(sums, "gradient")

    def _count_moved(self, chunks: Sequence[torch.Tensor], home: int | None) -> None:
        for chunk in chunks:
            if gpu_of(chunk) != home:
                self.session.moved(chunk.get_device(), size_of(chunk))


def _transfer(path: str, whole: torch.Tensor, dim: int, chunks: Sequence[torch.Tensor]) -> Transfer:
    rows = {chunk.get_device(): chunk.shape[dim] if chunk.dim() else 1 for chunk in chunks}
    return Transfer(path, shape_of(whole), size_of(whole), gpu_of(whole), dim, rows, whole.requires_grad)


def watch(session: Session, wrappers: Wrappers, modules: Modules, inspector: Inspector, use: ModuleUse) -> Gathered:
    passes = _Passes(session, wrappers, modules, inspector, use)
    _watch_functions(passes, modules)
    _watch_communication(passes)
    return passes.gathered


def _watch_functions(passes: _Passes, known_modules: Modules) -> None:
    shielded, inspector = passes.session.shielded, passes.inspector
    # In `torch.nn.parallel` itself, functions shadow the modules of the same names.
    scatter_gather, replicate, parallel_apply, data_parallel = (
        sys.modules[f"torch.nn.parallel.{name}"]
        for name in ("scatter_gather", "replicate", "parallel_apply", "data_parallel")
    )
    importers = data_parallel, torch.nn.parallel

    @wrap(scatter_gather, "scatter_kwargs", *importers)
    def scatter_all(original: Any, inputs: Any, kwargs: Any, target_gpus: Any, dim: int = 0) -> Any:
        with passes.phase("scatter") as watched:
            if watched:
                shielded(passes.name_tensors)(("args", inputs), ("kwargs", kwargs))
                shielded(inspector.scattering)((inputs, kwargs), target_gpus, dim)
            return original(inputs, kwargs, target_gpus, dim)

    @wrap(replicate, "replicate", *importers)
    def replicate_module(original: Any, network: Any, devices: Any, *args: Any, **kwargs: Any) -> Any:
        with passes.phase("replicate") as watched:
            if watched:
                shielded(passes.replicated)(network, devices)
            return original(network, devices, *args, **kwargs)

    @wrap(parallel_apply, "parallel_apply", *importers)
    def apply_replicas(original: Any, modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> Any:
        with passes.phase("apply") as watched:
            if not watched:
                return original(modules, inputs, kwargs_tup, devices)
            census = shielded(passes.census)(modules)
            with (
                known_modules.replicas_running(shielded(census.count) if census else None),
                passes.use.replicas_running(),
            ):
                try:
                    inputs, kwargs_tup = shielded(inspector.applying)(modules, inputs, kwargs_tup) or (
                        inputs,
                        kwargs_tup,
                    )
                    return original(modules, inputs, kwargs_tup, devices)
                finally:
                    shielded(inspector.applied)()

    @wrap(scatter_gather, "gather", *importers)
    def gather_all(original: Any, outputs: Any, target_device: Any, dim: int = 0) -> Any:
        with passes.phase("gather") as watched:
            if watched:
                shielded(inspector.gathering)(outputs)
            try:
                result = original(outputs, target_device, dim)
            except Exception:
                if watched:
                    shielded(inspector.gather_failed)(outputs)
                raise
            if watched:
                shielded(passes.returned)(outputs, result, dim)
            return result


def _watch_communication(passes: _Passes) -> None:
    session = passes.session

    @wrap(comm, "scatter")
    def scatter(
        original: Any, tensor: Any, devices: Any = None, chunk_sizes: Any = None, dim: int = 0, *a: Any, **k: Any
    ) -> Any:
        with passes.phase("scatter"):
            chunks = original(tensor, devices, chunk_sizes, dim, *a, **k)
            session.shielded(passes.scattered)(tensor, dim, chunks)
            return chunks

    @wrap(comm, "broadcast_coalesced")
    def broadcast(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with passes.phase("replicate"):
            copies = original(tensors, *args, **kwargs)
            session.shielded(passes.broadcast)(tensors, copies)
            return copies

    @wrap(comm, "gather")
    def gather(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with passes.phase("gather"):
            whole = original(tensors, *args, **kwargs)
            session.shielded(passes.joined)(tensors, whole)
            return whole

    @wrap(comm, "reduce_add_coalesced")
    def reduce(original: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with session.phase("reduce"):
            sums: Sequence[torch.Tensor] = ()
            try:
                return (sums := original(inputs, *args, **kwargs))
            finally:
                # Also when it ran out of memory, which is when the owners matter most.
                session.shielded(passes.reduced)(inputs, sums)
