"""Reads from a loss's graph how it joins its samples, which decides how the chunks' losses can be joined."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dpdoctor.probe.watchers.loss_graph import MEAN, SUM, ignored_target_of, op_of, saved_by, sources_of
from dpdoctor.record.proof import Reduction

_LINEAR = {"Unsqueeze", "Squeeze", "View", "UnsafeView", "ReshapeAlias", "Clone", "ToCopy", "Neg", "Add", "Sub", "Rsub"}
# After these, the number of values depends on the data.
_SELECTIONS = {"MaskedSelect", "Topk", "Sort"}
_ALONG_A_DIMENSION = {"Sum", "Mean", "Softmax", "LogSoftmax", "Logsumexp", "Var", "Std", "Amax", "Max", "Cumsum"}
# Where the loss ends and the model begins.
_LAYERS = {"Addmm", "Mm", "Convolution"}
_MOST_NODES_BELOW = 40


def reductions_of(node: Any) -> list[Reduction]:
    try:
        return list(_terms(node))
    except (RuntimeError, RecursionError):
        # A backward pass has freed what the graph had saved.
        return [Reduction("other")]


def _terms(node: Any) -> Iterator[Reduction]:
    op, sources, reduction = op_of(node), sources_of(node), getattr(node, "_saved_reduction", None)
    if op in _LINEAR or _is_gathered(node):
        for source in sources if op in _LINEAR else sources[:1]:
            yield from _terms(source)
    elif op in ("Mul", "Div") and _is_by_a_number(node):
        for term in _terms(sources[0]):
            yield Reduction("scaled-sum") if term.kind == "sum" else term
    elif op == "Sum" or reduction == SUM:
        yield Reduction("sum")
    elif (op != "Mean" and reduction != MEAN) or _looks_across_samples(node):
        yield Reduction("other")
    elif op.startswith("NllLoss"):
        weighs = saved_by(node, "weight") is not None
        yield Reduction("other") if weighs else Reduction("targets", ignored_target_of(node))
    else:
        yield Reduction("mean")


def _is_gathered(node: Any) -> bool:
    # The node of `torch.gather` has a number after this name.
    return type(node).__name__ == "GatherBackward"


def _is_by_a_number(node: Any) -> bool:
    first, *second = (source for source, _ in node.next_functions)
    if any(second) and (first is not None or op_of(node) == "Div"):
        return False
    constant = saved_by(node, "other" if first is not None else "self")
    return constant is None or not constant.is_cuda


def _looks_across_samples(node: Any) -> bool:
    below = [node]
    for found in below:
        indices = found._saved_indices if op_of(found) == "Index" else ()
        if op_of(found) in _SELECTIONS or any(index is not None and index.dtype == torch.bool for index in indices):
            return True
        if found is not node and _works_along_the_batch(found):
            return True
        if not _is_gathered(found) and op_of(found) not in _LAYERS and len(below) < _MOST_NODES_BELOW:
            below += sources_of(found)
    return False


def _works_along_the_batch(node: Any) -> bool:
    """As a Dice loss over the whole batch does. With no dimension given, it works along all."""
    if op_of(node) not in _ALONG_A_DIMENSION:
        return False
    dims = getattr(node, "_saved_dim", None)
    return not dims or (isinstance(dims, tuple) and 0 in dims)
