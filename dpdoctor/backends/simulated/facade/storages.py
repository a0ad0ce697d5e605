"""Storages on virtual GPUs, as checkpoints and `deepcopy` use them. Torch has no allocator to give them."""

from __future__ import annotations

from typing import Any

import torch

from dpdoctor.backends.simulated.facade.placement import translate
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.tensors import new_tensor
from dpdoctor.hooks.patch import wrap


def install() -> None:
    make_storage = torch.UntypedStorage.__new__

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = translate(kwargs.get("device"))
        if getattr(device, "type", None) != "cuda":
            return make_storage(cls, *args, **kwargs)
        if args and not isinstance(args[0], int):
            return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
        return new_tensor(device.index, [args[0] if args else 0], torch.uint8).untyped_storage()

    torch.UntypedStorage.__new__ = new  # type: ignore[method-assign]

    @wrap(torch.UntypedStorage, "new")
    def new_empty(original: Any, storage: Any) -> Any:
        return torch.UntypedStorage(0, device=storage.device) if storage.is_cuda else original(storage)

    @wrap(torch.UntypedStorage, "resize_")
    def resize(original: Any, storage: Any, size: int) -> Any:
        if storage.is_cuda and size != storage.nbytes():
            machine.refuse("resizing a storage in place, as FSDP does", "virtual storages have a fixed size")
        return storage if storage.is_cuda else original(storage, size)

    wrap(torch.UntypedStorage, "is_shared")(lambda original, storage: storage.is_cuda or original(storage))

    @wrap(torch.UntypedStorage, "_share_cuda_")
    def share(*args: Any) -> Any:
        machine.refuse("sending a GPU tensor to another process", "virtual GPU memory belongs to one process")
