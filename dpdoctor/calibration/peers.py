"""Checks and times the copies between GPUs. Any of this may hang, so it runs in a process that can be killed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.cuda import nccl

from dpdoctor.calibration.one_gpu import seconds_of

# Of 4-byte numbers. Some broken links carry small copies and lose large ones, and others do the reverse.
_COUNTS = (256, 1 << 24)


def _pattern(count: int, seed: int) -> Tensor:
    """Return numbers that differ for each pair, so that what an earlier copy left in memory cannot pass for them."""
    return torch.arange(1 + seed, 1 + seed + count, dtype=torch.int32)


def _copy(source: int, target: int, seed: int) -> dict[str, Any]:
    found: dict[str, Any] = {"peer_access": torch.cuda.can_device_access_peer(source, target)}
    for count in _COUNTS:
        pattern = _pattern(count, seed)
        sent, received = pattern.cuda(source), torch.zeros_like(pattern).cuda(target)
        received.copy_(sent)
        arrived = received.cpu()
        if wrong := int((arrived != pattern).sum()):
            zeros = "" if arrived.any() else " It was all zeros."
            return found | {"outcome": "wrong", "message": f"{wrong:,} of {count:,} numbers differed.{zeros}"}
    seconds = seconds_of(partial(received.copy_, sent), 5, (source, target))
    return found | {"outcome": "ok", "bytes_per_second": sent.nbytes / seconds}


def copy_patterns(pairs: list[list[int]]) -> Iterator[dict[str, Any]]:
    """Yield an empty result once CUDA has started, and then a `PeerCopy`'s fields for each pair."""
    for device in {device for pair in pairs for device in pair}:
        torch.zeros(1, device=f"cuda:{device}")
    yield {}
    for seed, (source, target) in enumerate(pairs):
        yield _copy(source, target, seed)


def all_reduce(gpus: int) -> Iterator[dict[str, Any]]:
    """Yield an empty result once CUDA has started, and then the bus bandwidth of an all-reduce over all the GPUs."""
    tensors = [torch.full(_COUNTS[-1:], 1.0 + device, device=f"cuda:{device}") for device in range(gpus)]
    yield {}
    if not nccl.is_available(tensors):
        yield {}
        return
    reduce = partial(nccl.all_reduce, tensors)
    reduce()
    if any(bool((tensor.cpu() != gpus * (gpus + 1) / 2).any()) for tensor in tensors):
        yield {"ring_problem": "gave wrong sums"}
        return
    sent = 2 * tensors[0].nbytes * (gpus - 1) / gpus
    yield {"ring_bytes_per_second": sent / seconds_of(reduce, 5, tuple(range(gpus)))}
