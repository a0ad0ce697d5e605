"""Records what each module's call keeps for the backward pass, and whether a second call would do the same."""

from __future__ import annotations

import inspect
import numbers
import random
import sys
import threading
import traceback
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dpdoctor.backends.tensors import gpu_of, size_of, tensors_in
from dpdoctor.compat import frames
from dpdoctor.compat.patch import wrap
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import ModuleCall

_MAX_CALLS_IN_A_PASS = 5000
_MAX_MODELS = 200


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[ModuleCall] = []
        # The places of the calls that are under way.
        self.open: list[int] = []


def install(passes: dict[int, list[ModuleCall]]) -> None:
    thread = _Thread()
    # A replica shares this dict with its original. It is kept, so that no other gets its id.
    built: dict[int, tuple[object, Site | None]] = {}

    @wrap(nn.Module, "__init__")
    def build(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not torch.compiler.is_compiling() and (isinstance(module, nn.Sequential) or _checkpoints_itself(module)):
            built[id(module._forward_hooks)] = module._forward_hooks, frames.user_site()

    @wrap(nn.Module, "__call__")
    def call(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        is_wrapper = isinstance(module, nn.DataParallel | DistributedDataParallel)
        is_full = bool(thread.open) and len(thread.calls) >= _MAX_CALLS_IN_A_PASS
        if is_wrapper or is_full or not torch.is_grad_enabled() or isinstance(module, torch.jit.ScriptModule):
            return original(module, *args, **kwargs)
        tensors = [tensor for _, tensor in tensors_in((args, kwargs))]
        device = next((gpu for gpu in map(gpu_of, tensors) if gpu is not None), None)
        if device is None and not torch.cuda.is_initialized():
            return original(module, *args, **kwargs)
        key = id(module._forward_hooks)
        record = _describe(module, (args, *kwargs.values()), thread.open[-1] if thread.open else None)
        record.is_recomputed = record.has_children and _is_beneath_a_checkpoint()
        record.built_at = built.get(key, (None, None))[1]
        thread.calls = thread.calls if thread.open else []
        thread.open.append(len(thread.calls))
        thread.calls.append(record)
        before, allocated = _traces(module, tensors), torch.cuda.memory_allocated(device)
        try:
            output = original(module, *args, **kwargs)
        finally:
            thread.open.pop()
        record.kept_bytes = torch.cuda.memory_allocated(device) - allocated
        results = [tensor for _, tensor in tensors_in(output)]
        record.output_bytes = sum(map(size_of, results))
        changed = (reason for reason, trace in _traces(module, tensors).items() if trace != before[reason])
        record.obstacle = record.obstacle or next(changed, None)
        has_graph = any(tensor.requires_grad for tensor in results)
        if not thread.open and has_graph and (key in passes or len(passes) < _MAX_MODELS):
            passes[key] = thread.calls
        return output


def _describe(module: nn.Module, arguments: tuple[Any, ...], parent: int | None) -> ModuleCall:
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    record = ModuleCall(f"{owner.__module__}:{owner.__qualname__}", parent, has_children=bool(module._modules))
    record.is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
    record.checkpoints_itself = _checkpoints_itself(module)
    code = getattr(inspect.unwrap(vars(owner)["forward"]), "__code__", None)
    record.code_at = frames.first_user_site([(code.co_filename, code.co_firstlineno)]) if code else None
    if code is not None and "data" in code.co_names and module._buffers:
        # A write through `data` leaves no trace.
        record.obstacle = "keeps state"
    elif "forward" in vars(module):
        record.obstacle = "has a forward of its own on the instance"
    elif not _is_fixed(arguments):
        record.obstacle = "is given an object that may change"
    return record


def _is_beneath_a_checkpoint() -> bool:
    stack = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in stack)


def _checkpoints_itself(module: nn.Module) -> bool:
    return getattr(type(module), "supports_gradient_checkpointing", False) is True


def _is_fixed(value: Any) -> bool:
    if isinstance(value, tuple | slice):
        return isinstance(value, slice) or all(map(_is_fixed, value))
    return value is None or isinstance(value, torch.Tensor | numbers.Number | str | torch.dtype | torch.device)


def _traces(module: nn.Module, inputs: list[torch.Tensor]) -> dict[str, object]:
    """Return what a call must leave as it is to be repeatable, by what a change would mean."""
    numpy = sys.modules.get("numpy.random")
    state: list[object] = [id(value) for value in vars(module).values()]
    if not isinstance(module, nn.modules.batchnorm._BatchNorm):
        state += [(id(buffer), _version_of(buffer)) for buffer in module._buffers.values() if buffer is not None]
    return {
        "keeps state": state,
        "draws from Python's or NumPy's generator": (random.getstate(), numpy and numpy.get_state()[2]),
        "changes its input in place": list(map(_version_of, inputs)),
    }


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
