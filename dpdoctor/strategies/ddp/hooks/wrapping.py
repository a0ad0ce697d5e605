"""Wraps a converted script's modules in DDP as they are first trained."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class ModuleWrapper:
    def __init__(self, rank: int, ranks: int, rendezvous: str, options: dict[str, bool]) -> None:
        self._rank, self._ranks, self._rendezvous, self._options = rank, ranks, rendezvous, options
        self._wrappers: dict[int, DistributedDataParallel] = {}
        self._synchronized: set[int] = set()

    def wrapped(self, module: nn.Module) -> DistributedDataParallel | None:
        """Return the module's DDP, or None for a part of a wrapped model or a module with no weights yet."""
        if id(module) not in self._wrappers:
            parameters = list(module.parameters())
            if any(id(parameter) in self._synchronized or nn.parameter.is_lazy(parameter) for parameter in parameters):
                return None
            if not dist.is_initialized():
                self._join(next(parameter.device for parameter in parameters if parameter.is_cuda))
            self._wrappers[id(module)] = DistributedDataParallel(module, **self._options)  # type: ignore[arg-type]
            self._synchronized.update(map(id, parameters))
        return self._wrappers[id(module)]

    def _join(self, device: torch.device) -> None:
        store = dist.FileStore(self._rendezvous, self._ranks)  # type: ignore[attr-defined]
        # Without `device_id`, torch 2.16 ties rank N's group to `cuda:N`, and here every rank uses one number.
        with torch.cuda.device(device):
            dist.init_process_group("nccl", store=store, rank=self._rank, world_size=self._ranks, device_id=device)
