"""Plausible stand-ins for results that are too costly to compute.

Constants will not do: they send every token to one expert and make every mask true.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dpdoctor.backends.simulated.tensors import CPU
from dpdoctor.backends.simulated.values.contents import ByteSource, Repeating, View, constant

_POOL_SIZE = 1_048_573

_INDEX_OPS = {"argmax", "argmin", "max", "min", "topk", "sort", "multinomial", "kthvalue", "median", "mode"}
_SUMMARIES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "mean": torch.mean,
    "max": torch.max,
    "amax": torch.max,
    "min": torch.min,
    "amin": torch.min,
}
# Their results are their first argument's values, or most of them, in another order.
_REARRANGEMENTS = (
    "cat", "copy", "index", "gather", "embedding", "flip", "roll", "constant_pad", "masked_fill", "scatter",
    "upsample", "max_pool", "avg_pool", "native_dropout", "tril", "triu", "sort", "topk", "_index_put",
)  # fmt: skip


@functools.cache
def _pool() -> torch.Tensor:
    generator = torch._C.Generator().manual_seed(0)
    return torch.randn(_POOL_SIZE, generator=generator, dtype=torch.float32, device=CPU).repeat(2)


def _normal(fingerprint: int, count: int) -> torch.Tensor:
    start = fingerprint % _POOL_SIZE
    return _pool()[start : start + min(count, _POOL_SIZE)]


def shaped(dtype: torch.dtype, fingerprint: int, shape: Callable[[torch.Tensor], torch.Tensor]) -> ByteSource:
    """Return standard normal noise, passed through `shape`."""
    return Repeating(dtype, lambda count: shape(_normal(fingerprint, count)), False, fingerprint)


def normal(dtype: torch.dtype, fingerprint: int, scale: float = 1.0, mean: float = 0.0) -> ByteSource:
    return shaped(dtype, fingerprint, lambda noise: noise * scale + mean)


@functools.cache
def gradient(dtype: torch.dtype) -> ByteSource:
    """Return noise for a gradient, small enough that an optimizer leaves the weights plausible."""
    return normal(dtype, 0, 1e-3)


def positive(dtype: torch.dtype, fingerprint: int) -> ByteSource:
    return shaped(dtype, fingerprint, lambda noise: (0.25 * noise).exp())


def uniform(dtype: torch.dtype, fingerprint: int, low: float, high: float) -> ByteSource:
    return shaped(dtype, fingerprint, lambda noise: low + (high - low) * torch.special.ndtr(noise).clamp(max=0.999999))


def layer_output(dtype: torch.dtype, fingerprint: int, weight: View, bias: View | None, fan_in: int) -> ByteSource:
    """Return noise of the size that these weights give to unit inputs. An untrained detector's scores need it."""
    if weight.depth > 8 or (bias is not None and bias.depth > 8):
        return normal(dtype, fingerprint)

    def shape(noise: torch.Tensor) -> torch.Tensor:
        size = weight.sample().abs().float().square().mean().sqrt() * math.sqrt(fan_in)
        mean = 0.0 if bias is None or bias.dtype.is_complex else float(bias.sample().float().mean())
        return noise * size.nan_to_num(1.0).clamp(max=4.0) + (mean if math.isfinite(mean) else 0.0)

    return shaped(dtype, fingerprint, shape)


def plausible(name: str, args: Sequence[Any], result: torch.Tensor, fingerprint: int) -> ByteSource:
    """Return a stand-in for one result of the op `name`, whose tensor arguments are given as views."""
    dtype, first = result.dtype, args[0] if args else None
    if isinstance(first, list) and first:
        first = first[0]
    if not isinstance(first, View):
        return unrelated(dtype, result.numel(), fingerprint)
    source: View = first
    folded = source.numel // max(result.numel(), 1)

    def from_sample(summarise: Callable[[torch.Tensor], torch.Tensor]) -> ByteSource:
        return Repeating(dtype, lambda _: summarise(source.sample()), False, fingerprint, source.depth + 1)

    if name in _INDEX_OPS and dtype == torch.int64 and source.dtype != torch.int64:
        if name in ("topk", "sort", "multinomial") and source.shape:
            folded = source.shape[-1 if name == "multinomial" else args[2]]
        return uniform(dtype, fingerprint, 0, folded)
    if name in ("_softmax", "_log_softmax") and source.shape:
        share = 1 / max(source.shape[args[1]], 1)
        return constant(dtype, share, False) if name == "_softmax" else normal(dtype, fingerprint, 0.1, math.log(share))
    if "linalg" in name and dtype == torch.int32:
        # The status of a factorisation.
        return constant(dtype, 0, False)
    if name in ("all", "any"):
        return from_sample(getattr(torch, name))
    if name == "sum":
        return from_sample(lambda sample: sample.double().mean() * folded)
    if name.startswith(("var", "std")):
        return positive(dtype, fingerprint)
    if name in _SUMMARIES:
        return from_sample(lambda sample: _SUMMARIES[name](sample.double()))
    if name.startswith("nll_loss") and result.dim() == 0:
        return from_sample(lambda sample: sample.float().mean().abs())
    if name.startswith(_REARRANGEMENTS) and (dtype == source.dtype or name == "copy"):
        return from_sample(lambda sample: sample)
    return (
        positive(dtype, fingerprint) if folded > 1 and "norm" in name else unrelated(dtype, result.numel(), fingerprint)
    )


def unrelated(dtype: torch.dtype, count: int, fingerprint: int) -> ByteSource:
    if dtype.is_floating_point or dtype.is_complex:
        # Lone numbers are mostly losses and norms, whose roots and logarithms get taken.
        return positive(dtype, fingerprint) if count == 1 else normal(dtype, fingerprint)
    return uniform(dtype, fingerprint, 0, 2) if dtype != torch.bool else shaped(dtype, fingerprint, lambda x: x > 0)
