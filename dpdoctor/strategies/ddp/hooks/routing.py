"""Keeps DataParallel to one GPU, and sends each outermost module's training calls through DDP."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dpdoctor.backends.tensors import tensors_in
from dpdoctor.compat.patch import wrap
from dpdoctor.record.exchange import Strategy
from dpdoctor.tracker.session import Session

_STEPS_COUNTED = 8


class _Router:
    def __init__(self, session: Session, strategy: Strategy, rank: int, rendezvous: str) -> None:
        self._session, self._strategy, self._rank, self._rendezvous = session, strategy, rank, rendezvous
        self._inside = threading.local()
        self._ports: dict[int, DistributedDataParallel] = {}
        self._synchronised: set[int] = set()
        self._count = session.shielded(self._count_samples)

    def call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        nested = getattr(self._inside, "call", False) or session.within("apply", "backward", "data")
        if nested or not session.active or not any(p.is_cuda for p in module.parameters()):
            return original(module, *args, **kwargs)
        trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())
        self._inside.call = True
        try:
            port = self._port(module) if trains and self._strategy.kind == "ddp" else None
            result = original(module, *args, **kwargs) if port is None else port(*args, **kwargs)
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
        # The first model to run is the one that is given the batch. A generator's noise comes from elsewhere.
        trace.samples_by_step.setdefault(step, rows)
        if any(isinstance(part, nn.DataParallel) for part in module.modules()):
            trace.wrapped_rows_by_step[step] = trace.wrapped_rows_by_step.get(step, 0) + rows

    def _port(self, module: nn.Module) -> DistributedDataParallel | None:
        if id(module) not in self._ports:
            parameters = list(module.parameters())
            # A part of a model that has its DDP already, or one that has yet to make its weights.
            if any(id(parameter) in self._synchronised or nn.parameter.is_lazy(parameter) for parameter in parameters):
                return None
            if not dist.is_initialized():
                self._join(next(parameter.device for parameter in parameters if parameter.is_cuda))
            tolerant = self._strategy.tolerant
            options = {"find_unused_parameters": True, "broadcast_buffers": False} if tolerant else {}
            self._ports[id(module)] = DistributedDataParallel(module, **options)  # type: ignore[arg-type]
            self._synchronised.update(map(id, parameters))
        return self._ports[id(module)]

    def _join(self, device: torch.device) -> None:
        """Without `device_id`, torch 2.16 ties rank N's group to `cuda:N`, and here every rank uses one number."""
        ranks = self._strategy.ranks
        store = dist.FileStore(self._rendezvous, ranks)  # type: ignore[attr-defined]
        with torch.cuda.device(device):
            dist.init_process_group("nccl", store=store, rank=self._rank, world_size=ranks, device_id=device)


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


def install(session: Session, strategy: Strategy, rank: int, rendezvous: str) -> None:
    router = _Router(session, strategy, rank, rendezvous)
    if strategy.kind != "as-written":
        # With one device torch skips `gather`, and a subclass's `scatter` may expect several.
        wrap(nn.DataParallel, "forward")(_forward_on_one_gpu)
    # A hook could not call DDP in the module's place. Scripts also call a wrapper's `forward` directly.
    wrap(nn.Module, "__call__")(router.call)
    wrap(nn.DataParallel, "forward")(router.call)
    if strategy.kind == "as-written":
        return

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
