"""Reads from a loss's graph whether it compares the samples of a batch with each other."""

from __future__ import annotations

from typing import Any

import torch

from dpdoctor.backends.tensors import tensors_in
from dpdoctor.compat import frames
from dpdoctor.compat.patch import wrap
from dpdoctor.strategies.dp.record import ReplicaObservations
from dpdoctor.tracker.graph_nodes import sources_of
from dpdoctor.tracker.session import Session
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


def watch(session: Session) -> None:
    @session.shielded
    def read(roots: Any) -> None:
        if any(root.grad_fn is not None and compares_samples(root.grad_fn) for _, root in tensors_in(roots)):
            session.trace.observations.of(ReplicaObservations).compares_samples_at = frames.user_site()

    # The graph is freed by the pass. Later steps are timed, and left alone.
    @wrap(torch.autograd, "backward")
    def backward(original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if session.step <= 2:
            read(tensors)
        return original(tensors, *args, **kwargs)
