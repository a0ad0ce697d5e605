"""Counts the samples of a converted script, and sends its outermost modules' training calls through other wrappers."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpdoctor.backends.tensors import first_shapes, tensors_in
from dpdoctor.compat.patch import wrap
from dpdoctor.tracker.session import Session

_STEPS_COUNTED = 8


# Returns what is called in a module's place, or None to call the module itself.
Route = Callable[[nn.Module], nn.Module | None]


class _Router:
    def __init__(self, session: Session, route: Route) -> None:
        self._session, self._route = session, route
        self._inside = threading.local()
        # Of the first tensor in the latest batch of a DataLoader.
        self.fetched_rows = 0
        self._count = session.shielded(self._count_samples)

    def call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        nested = getattr(self._inside, "call", False) or session.within("apply", "backward", "data")
        if nested or not session.active or not any(p.is_cuda for p in module.parameters()):
            return original(module, *args, **kwargs)
        trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())
        self._inside.call = True
        try:
            wrapper = self._route(module) if trains else None
            result = original(module, *args, **kwargs) if wrapper is None else wrapper(*args, **kwargs)
        finally:
            self._inside.call = False
        if trains and session.step <= _STEPS_COUNTED:
            self._count(module, args, kwargs)
        return result

    def _count_samples(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        tensors = [tensor for _, tensor in tensors_in((args, kwargs)) if tensor.dim()]
        step, trace = self._session.step, self._session.trace
        if not tensors:
            return
        rows = tensors[0].size(min(module.dim if isinstance(module, nn.DataParallel) else 0, tensors[0].dim() - 1))
        # A sample may be several rows, as with two crops of an image.
        is_multiple = self.fetched_rows and rows % self.fetched_rows == 0 and getattr(module, "dim", 0) == 0
        # The first model to run is the one that is given the batch. A generator's noise comes from elsewhere.
        trace.samples_by_step.setdefault(step, self.fetched_rows if is_multiple else rows)
        if any(isinstance(part, nn.DataParallel) for part in module.modules()):
            trace.wrapped_rows_by_step[step] = trace.wrapped_rows_by_step.get(step, 0) + rows


def _forward_on_one_gpu(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not wrapper.device_ids:
        return original(wrapper, *args, **kwargs)
    try:
        inputs, keywords = wrapper.scatter(args, kwargs, wrapper.device_ids)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        # A subclass with a share for each GPU cannot split among one.
        inputs, keywords = nn.DataParallel.scatter(wrapper, args, kwargs, wrapper.device_ids)
    result = wrapper.module(*(inputs[0] if inputs else ()), **(keywords[0] if keywords else {}))
    # Torch gathers nothing from one device, but the script expects its output on the output device.
    return result if wrapper.output_device == wrapper.device_ids[0] else wrapper.gather([result], wrapper.output_device)


def install(session: Session, route: Route = lambda module: None) -> None:
    router = _Router(session, route)
    # A hook could not call a wrapper in the module's place. Scripts also call DataParallel's `forward` directly.
    wrap(nn.Module, "__call__")(router.call)
    wrap(nn.DataParallel, "forward")(router.call)

    # For the samples in a batch.
    @wrap(_BaseDataLoaderIter, "__next__")
    def fetch(original: Any, iterator: Any) -> Any:
        batch = original(iterator)
        router.fetched_rows = next((shape.sizes[0] for shape in first_shapes(batch) if shape.sizes), 0)
        return batch


def keep_to_one_gpu() -> None:
    """Make every DataParallel use only its first device. Call this before `install`."""
    # With one device torch skips `gather`, and a subclass's `scatter` may expect several.
    wrap(nn.DataParallel, "forward")(_forward_on_one_gpu)

    # The script still sees every GPU, so the wrapper would take them all.
    @wrap(nn.DataParallel, "__init__")
    def on_one_gpu(
        original: Any, wrapper: Any, /, module: nn.Module, device_ids: Any = None, *a: Any, **k: Any
    ) -> None:
        original(wrapper, module, list(device_ids or [0])[:1], *a, **k)

    # And so would the functional form.
    @wrap(sys.modules["torch.nn.parallel.data_parallel"], "data_parallel", nn.parallel)
    def functional(original: Any, /, module: nn.Module, inputs: Any, device_ids: Any = None, *a: Any, **k: Any) -> Any:
        return original(module, inputs, list(device_ids or [0])[:1], *a, **k)
