"""What the replicas of one forward pass returned."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dpdoctor.backends.tensors import shape_of
from dpdoctor.probe.watchers.loss_graph import MEAN, ignored_target_of, op_of, saved_by, sources_of
from dpdoctor.record.passes import Result

_MOST_RESULTS = 32
_DEEPEST = 12
_KEEP_A_MEAN = {"Unsqueeze", "Squeeze", "View", "UnsafeView", "ReshapeAlias", "Clone", "ToCopy", "Neg", "Add", "Sub"}


class _Mean(NamedTuple):
    values: int
    # What it is multiplied by on its way out of the replica.
    factor: float
    ignored_target: int | None = None


def describe_results(outputs: Sequence[Any], may_read_values: bool) -> list[Result]:
    return list(itertools.islice(_results(outputs, "", may_read_values), _MOST_RESULTS))


def _results(values: Sequence[Any], path: str, may_read_values: bool) -> Iterator[Result]:
    first = values[0]
    result = Result(path, [type(value).__name__ for value in values], [None] * len(values))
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
    """The first term of the loss for which the replicas averaged different numbers of values."""
    terms = [list(_means(loss.grad_fn, 1.0, _DEEPEST, may_read_values)) for loss in losses]
    if len({len(found) for found in terms}) == 1:
        for term in zip(*terms, strict=True):
            # A mean that each replica scales in its own way has been weighted.
            if len({mean.values for mean in term}) > 1 and len({mean.factor for mean in term}) == 1:
                return term
    return []


def _means(node: Any, factor: float, depth: int, may_read_values: bool) -> Iterator[_Mean]:
    """The means that a number is the sum of."""
    if node is None or not depth:
        return
    op, sources = op_of(node), sources_of(node)
    if op == "Mean":
        yield _Mean(math.prod(node._saved_self_sym_sizes), factor)
    elif getattr(node, "_saved_reduction", None) == MEAN:
        yield _mean_over_targets(node, factor, may_read_values)
    elif op in _KEEP_A_MEAN:
        for source in sources:
            yield from _means(source, factor, depth - 1, may_read_values)
    elif op in ("Mul", "Div") and len(sources) == 1:
        divides_a_sum = op == "Div" and op_of(sources[0]) == "Sum"
        constant = saved_by(node, "other" if node.next_functions[0][0] is not None else "self")
        if constant is None or constant.numel() != 1 or (constant.is_cuda and not (divides_a_sum and may_read_values)):
            return
        value = float(constant.item())
        if divides_a_sum and math.isfinite(value):
            yield _Mean(round(value), factor)
        elif value:
            yield from _means(sources[0], factor * (value if op == "Mul" else 1 / value), depth - 1, may_read_values)


def _mean_over_targets(node: Any, factor: float, may_read_values: bool) -> _Mean:
    targets = saved_by(node, "target")
    if targets is None:
        return _Mean(0, factor)
    if may_read_values and op_of(node).startswith("NllLoss") and targets.is_contiguous():
        ignored = ignored_target_of(node)
        counted = int((targets.cpu() != ignored).sum())
        return _Mean(counted, factor, ignored if counted < targets.numel() else None)
    return _Mean(targets.numel(), factor)
