"""Reads from a loss's graph whether it multiplies a model's results with each other, as a contrastive loss does."""

from __future__ import annotations

from typing import Any

from dpdoctor.tracker.graph_nodes import sources_of
from dpdoctor.tracker.watchers.loss_graph import op_of

# Attention multiplies within each sample, so its products are batched ones.
_PAIRWISE = {"Mm", "Addmm", "Cdist", "EuclideanDist", "Pdist"}
_LAYERS = {"Addmm", "Mm", "Bmm", "Convolution", "Embedding"}


def multiplies_results(root: Any) -> bool:
    # For each node: whether a layer made its value, or one that it comes from.
    is_result: dict[Any, bool] = {}
    pending = [root]
    while pending:
        node = pending[-1]
        sources = sources_of(node)
        if unknown := [source for source in sources if source not in is_result]:
            pending += unknown
            continue
        op = op_of(pending.pop())
        factors = [source for source, _ in node.next_functions[-2:] if source is not None]
        if op in _PAIRWISE and sum(is_result.get(factor, False) for factor in factors) >= (1 if op == "Pdist" else 2):
            return True
        is_result[node] = op in _LAYERS or any(is_result[source] for source in sources)
    return False
