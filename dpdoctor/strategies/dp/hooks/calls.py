"""Groups DataParallel's phases into calls, and records the tensors that each call moves between GPUs."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch._utils import _get_device_index

from dpdoctor.backends.tensors import gpu_of, shape_of, size_of, tensors_in
from dpdoctor.compat import frames
from dpdoctor.record.trace import Call, Transfer
from dpdoctor.strategies.dp.hooks.arguments import Arguments
from dpdoctor.strategies.dp.hooks.inspection import Inspector
from dpdoctor.tracker.session import Activity, Session
from dpdoctor.tracker.watchers.base import Watcher
from dpdoctor.tracker.watchers.layers import FlopCounter, list_layers
from dpdoctor.tracker.watchers.module_use import ModuleUse
from dpdoctor.tracker.watchers.modules import Modules
from dpdoctor.tracker.watchers.wrappers import Wrappers

# Keyed by the autograd node of each gathered tensor. Weak, so an entry lives no longer than its graph.
Gathered = weakref.WeakKeyDictionary[Any, tuple[Call, Transfer]]

_MAX_TRANSFERS_PER_CALL = 64
_MAX_OUTPUTS_FOLLOWED = 256
_ORDER = ["scatter", "replicate", "apply", "gather"]


class Calls(Watcher):
    """Builds one `Call` for each forward pass. Its methods take the arguments of torch's functions."""

    in_light_steps = ("enter", "failed", "succeeded", "applying", "applied")

    def __init__(
        self, session: Session, wrappers: Wrappers, modules: Modules, inspector: Inspector, use: ModuleUse
    ) -> None:
        super().__init__(session)
        self._wrappers, self._modules = wrappers, modules
        self._inspector, self._use = inspector, use
        self.gathered: Gathered = weakref.WeakKeyDictionary()
        self._call = Call(-1, 0, None, False)
        self._done: set[str] = set(_ORDER)
        self._paths: dict[int, str] = {}
        self._counted: set[int] = set()
        # The gathered tensors that are alive, by id.
        self._outputs: dict[int, tuple[weakref.ref[torch.Tensor], Transfer]] = {}

    @property
    def _is_nested(self) -> bool:
        """Whether the caller is a replica or the backward pass, whose scatters and gathers are not recorded."""
        return self._session.within("apply", "backward", "loss-backward")

    def enter(self, phase: str) -> Activity | None:
        """Begin a phase. Return None if it is nested in another, or has begun already."""
        if self._session.current.phase == phase or self._is_nested:
            return None
        self._advance(phase)
        return self._session.enter(phase, call=self._call.id)

    def failed(self, phase: str, error: Exception) -> None:
        self._inspector.failed(phase, error)

    def succeeded(self, phase: str) -> None:
        if phase in ("apply", "gather"):
            self._session.afterwards("loss", self._call.id)

    def _advance(self, name: str) -> None:
        # Subclasses scatter several times, or replicate first. So a new call starts only after an apply.
        if name != "gather" and ("apply" in self._done or not self._is_current(name)):
            self._session.driver_thread = threading.get_ident()
            self._session.check_step_boundary()
            if not self._session.light:
                self._begin_call()
            self._done = set()
        self._done.add(name)

    def _begin_call(self) -> None:
        stack = frames.user_stack()
        site = stack[0] if stack else None
        self._call = Call(self._call.id + 1, self._session.step, site, torch.is_grad_enabled(), stack=stack)
        self._call.cudnn_benchmark = bool(torch.backends.cudnn.benchmark)
        self._session.calls.append(self._call)
        self._inspector.begin(self._call)

    def _is_current(self, phase: str) -> bool:
        """Return whether the phase belongs to the latest call."""
        # A wrapper with one device only scatters. One with several may still have just one chunk to apply.
        calls = self._session.calls
        goes_on = len(self._call.devices) != 1 or "replicate" in {phase, *self._done}
        return goes_on and (self._session.light or (bool(calls) and calls[-1] is self._call))

    def scattering(self, inputs: Any, kwargs: Any, target_gpus: Sequence[Any], dim: int = 0) -> None:
        if not self._is_nested:
            self._paths = {id(t): path for path, t in (*tensors_in(inputs, "args"), *tensors_in(kwargs, "kwargs"))}
            self._inspector.scattering((inputs, kwargs), target_gpus, dim)

    def scattered(
        self, chunks: Sequence[torch.Tensor], /, tensor: torch.Tensor, devices: Any = None, chunk_sizes: Any = None,
        dim: int = 0, *_: Any, **__: Any,
    ) -> None:  # fmt: skip
        self._count_moved(chunks, gpu_of(tensor))
        if self._session.current.phase == "scatter":
            self._session.tag([tensor], "input")
            reference, output = self._outputs.get(id(tensor), (None, None))
            if reference and output and reference() is tensor and len(output.passed_to) < _MAX_TRANSFERS_PER_CALL:
                output.passed_to.append(self._call.id)
            self._call.devices = self._call.devices or [chunk.get_device() for chunk in chunks]
            if len(self._call.inputs) < _MAX_TRANSFERS_PER_CALL:
                self._call.inputs.append(_transfer(self._paths.get(id(tensor), ""), tensor, dim, chunks))

    def replicating(self, network: nn.Module, devices: Sequence[Any], *_: Any, **__: Any) -> None:
        if self._is_nested:
            return
        self._call.devices = [device if type(device) is int else _get_device_index(device, True) for device in devices]
        self._inspector.replicating(network)
        devices = self._call.devices
        # A module that no wrapper was built around is run by the functional form.
        wrapper = self._wrappers.find(network) or self._wrappers.add(network, "data_parallel", devices, len(devices))
        if wrapper is None:
            return
        self._call.wrapper = wrapper.id
        wrapper.calls += 1
        self._use.wrapper_called(network)
        if self._needs_layer_count():
            wrapper.layers = list_layers(network, self._modules)

    def applying(self, replicas: Sequence[Any], inputs: Any, keywords: Any) -> Arguments | None:
        """Start watching the replicas. Return the inputs and keywords to use in place of these, if any."""
        training = self._modules.take_wrappers_mode()
        if self._session.light:
            self._modules.hook_replicas(None)
            return None
        self._call.training = training
        # A subclass may have put a decorator, such as autocast, around each replica.
        replicas = [inspect.unwrap(each) if inspect.isfunction(each) else each for each in replicas]
        counter = self._flop_counter(replicas)
        self._modules.hook_replicas(self._session.shielded(counter.count) if counter else None)
        return self._inspector.applying(replicas, inputs, keywords)

    def apply_failed(self, inputs: Any, keywords: Any) -> None:
        self._inspector.apply_failed(inputs, keywords)

    def applied(self) -> None:
        if not self._session.light:
            self._inspector.applied()
        self._modules.hook_script_calls()

    def _needs_layer_count(self) -> bool:
        """Return whether this is the wrapper's first training pass, by which lazy and frozen layers are final."""
        return self._call.wrapper not in self._counted and self._call.with_gradients and not self._session.timed

    def _flop_counter(self, replicas: Sequence[Any]) -> FlopCounter | None:
        wrapper = self._call.wrapper
        if wrapper is None or not self._needs_layer_count():
            return None
        self._counted.add(wrapper)
        modules = [replica for replica in replicas if isinstance(replica, nn.Module)]
        return FlopCounter(self._session.trace.wrappers[wrapper].layers, modules)

    def broadcast(self, copies: Sequence[Any], /, tensors: Sequence[torch.Tensor], *_: Any, **__: Any) -> None:
        size = sum(map(size_of, tensors))
        for copy in copies[1:] if tensors else ():
            self._session.moved(copy[0].get_device(), size)

    def joined(self, whole: torch.Tensor, /, tensors: Sequence[torch.Tensor], *_: Any, **__: Any) -> None:
        self._count_moved(tensors, gpu_of(whole))

    def gathering(self, outputs: Sequence[Any], target_device: Any, dim: int = 0) -> None:
        if not self._is_nested:
            self._inspector.gathering(outputs)

    def gather_failed(self, outputs: Sequence[Any], target_device: Any, dim: int = 0) -> None:
        if not self._is_nested:
            self._inspector.gather_failed(outputs)

    def returned(self, result: Any, /, outputs: Sequence[Any], target_device: Any, dim: int = 0) -> None:
        if self._is_nested:
            return
        self._outputs = {key: entry for key, entry in self._outputs.items() if entry[0]() is not None}
        shards = [dict(tensors_in(output)) for output in outputs]
        for path, whole in list(tensors_in(result))[:_MAX_TRANSFERS_PER_CALL]:
            transfer = _transfer(path, whole, dim, [shard[path] for shard in shards if path in shard])
            self._call.outputs.append(transfer)
            if len(self._outputs) < _MAX_OUTPUTS_FOLLOWED:
                self._outputs[id(whole)] = weakref.ref(whole), transfer
            if isinstance(whole.grad_fn, torch.autograd.function.BackwardCFunction):
                self.gathered[whole.grad_fn] = self._call, transfer

    def reduced(self, gradients: Sequence[Sequence[torch.Tensor]], sums: Sequence[torch.Tensor]) -> None:
        for replica in gradients:
            self._session.tag(replica, "replica-gradient")
            if replica and sums and gpu_of(replica[0]) != gpu_of(sums[0]):
                self._session.moved(replica[0].get_device(), sum(map(size_of, replica)))
        self._session.tag(sums, "gradient")

    def _count_moved(self, chunks: Sequence[torch.Tensor], source_device: int | None) -> None:
        for chunk in chunks:
            if gpu_of(chunk) != source_device:
                self._session.moved(chunk.get_device(), size_of(chunk))


def _transfer(path: str, whole: torch.Tensor, dim: int, chunks: Sequence[torch.Tensor]) -> Transfer:
    rows = {chunk.get_device(): chunk.shape[dim] if chunk.dim() else 1 for chunk in chunks}
    return Transfer(path, shape_of(whole), size_of(whole), gpu_of(whole), dim, rows, whole.requires_grad)
