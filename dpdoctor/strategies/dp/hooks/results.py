"""Records the outputs of the replicas of one forward pass."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dpdoctor.backends.tensors import shape_of
from dpdoctor.strategies.dp.record import ReplicaOutput
from dpdoctor.tracker.watchers.loss_graph import (
    GraphTerm,
    constant_of,
    ignored_target_of,
    op_of,
    reduction_of,
    saved_by,
    terms_of,
)

_MAX_RESULTS = 32
_MAX_TERMS = 16


class _Mean(NamedTuple):
    values: int
    # What it is multiplied by on its way out of the replica.
    factor: float
    ignored_target: int | None = None


def describe_results(outputs: Sequence[Any], may_read_values: bool) -> list[ReplicaOutput]:
    return list(itertools.islice(_results(outputs, "", may_read_values), _MAX_RESULTS))


def _results(values: Sequence[Any], path: str, may_read_values: bool) -> Iterator[ReplicaOutput]:
    first = values[0]
    result = ReplicaOutput(path, [type(value).__name__ for value in values], [None] * len(values))
    if all(isinstance(value, torch.Tensor) and not value.is_nested for value in values):
        result.types, result.shapes = ["Tensor"] * len(values), [shape_of(value) for value in values]
        result.on_host = not all(value.is_cuda for value in values)
        if all(value.numel() == 1 for value in values):
            means = _unequal_means(values, may_read_values)
            result.counts = [mean.values for mean in means]
            result.ignored_target = next((m.ignored_target for m in means if m.ignored_target is not None), None)
    elif isinstance(first, dict | list | tuple) and len(set(result.types)) == 1:
        keys = list(first) if isinstance(first, dict) else range(len(first))
        if all(
            len(value) == len(first) and (not isinstance(value, dict) or set(value) == set(keys)) for value in values
        ):
            for key in keys:
                yield from _results([value[key] for value in values], f"{path}[{key!r}]", may_read_values)
            return
        result.lengths = [len(value) for value in values]
    if any(value is not None for value in values):
        yield result


def _unequal_means(losses: Sequence[torch.Tensor], may_read_values: bool) -> Sequence[_Mean]:
    """Return the first term of the loss for which the replicas averaged different numbers of values."""
    terms = [_means(loss.grad_fn, may_read_values) for loss in losses]
    if len({len(found) for found in terms}) == 1:
        for term in zip(*terms, strict=True):
            # A mean that each replica scales in its own way has been weighted.
            if len({mean.values for mean in term}) > 1 and len({mean.factor for mean in term}) == 1:
                return term
    return []


def _means(node: Any, may_read_values: bool) -> list[_Mean]:
    """Return the means that were added up to give this autograd node."""
    terms = itertools.islice(terms_of(node), _MAX_TERMS) if node is not None else ()
    return [mean for term in terms if (mean := _as_mean(term, may_read_values)) is not None]


def _as_mean(term: GraphTerm, may_read_values: bool) -> _Mean | None:
    node, scalings = term
    if op_of(node) == "Sum" and scalings and op_of(scalings[-1]) == "Div":
        count, factor = _number(scalings[-1], may_read_values), _factor(scalings[:-1])
        return _Mean(round(count), factor) if count is not None and factor else None
    if reduction_of(node) != "mean" or not (factor := _factor(scalings)):
        return None
    if op_of(node) == "Mean":
        return _Mean(math.prod(node._saved_self_sym_sizes), factor)
    return _mean_over_targets(node, factor, may_read_values)


def _factor(scalings: Sequence[Any]) -> float | None:
    factor = 1.0
    for scaling in scalings:
        number = _number(scaling, may_read_values=False)
        if not number:
            return None
        factor *= number if op_of(scaling) == "Mul" else 1 / number
    return factor


def _number(scaling: Any, may_read_values: bool) -> float | None:
    constant = constant_of(scaling)
    if constant is None or constant.numel() != 1 or (constant.is_cuda and not may_read_values):
        return None
    number = float(constant.item())
    return number if math.isfinite(number) else None


def _mean_over_targets(node: Any, factor: float, may_read_values: bool) -> _Mean:
    targets = saved_by(node, "target")
    if targets is None:
        return _Mean(0, factor)
    if may_read_values and op_of(node).startswith("NllLoss") and targets.is_contiguous():
        ignored = ignored_target_of(node)
        counted = int((targets.cpu() != ignored).sum())
        return _Mean(counted, factor, ignored if counted < targets.numel() else None)
    return _Mean(targets.numel(), factor)
