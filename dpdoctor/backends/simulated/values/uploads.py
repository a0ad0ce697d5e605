"""Samples a host tensor that is too large to keep whole when it moves to a virtual GPU."""

from __future__ import annotations

import weakref

import torch

from dpdoctor.backends.simulated.tensors import CPU
from dpdoctor.backends.simulated.values.contents import ByteSource, Known, Repeating

# Prime, so that the repeated sample does not line up with a tensor's rows.
SAMPLED = 16_381

# Storages of which only the first `SAMPLED` elements were initialised.
known_by_their_start: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def is_partly_known(values: torch.Tensor) -> bool:
    return len(known_by_their_start) > 0 and values.untyped_storage() in known_by_their_start


def sample_of(values: torch.Tensor, dtype: torch.dtype) -> ByteSource:
    """Return a sample from all over the tensor, so that a mask made from it has the right share of true values."""
    reach = min(SAMPLED, values.numel()) if is_partly_known(values) else values.numel()
    sample = values.take(torch.randint(reach, [SAMPLED], generator=torch._C.Generator().manual_seed(0), device=CPU))
    return Repeating(dtype, lambda _: sample, False, Known(sample).fingerprint)
