"""Reads from a loss's graph whether it compares the samples of a batch with each other."""

from __future__ import annotations

from typing import Any

from dpdoctor.tracker.graph_nodes import sources_of
from dpdoctor.tracker.watchers.loss_graph import is_gathered, op_of

_PAIRWISE = {"Mm", "Addmm", "Cdist", "EuclideanDist", "Pdist"}


def outside_wrappers(root: Any) -> list[Any]:
    """Return the nodes from the loss down to the gathered outputs, with those."""
    nodes, seen = [root], {root}
    for node in nodes:
        for source in () if is_gathered(node) else sources_of(node):
            if source not in seen:
                seen.add(source)
                nodes.append(source)
    return nodes


def compares_samples(root: Any) -> bool:
    """Return whether the loss multiplies gathered outputs with each other, or takes their pairwise distances."""

    def is_output(node: Any) -> bool:
        return any(map(is_gathered, outside_wrappers(node)))

    products = (node for node in outside_wrappers(root) if op_of(node) in _PAIRWISE)
    return any(sum(map(is_output, sources_of(node)[-2:])) >= (1 if op_of(node) == "Pdist" else 2) for node in products)
