"""Reads the decision trees that the package's fitted models are stored as."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# A branch is [feature, limit, tree if the feature is at most the limit, tree if not]; the rest are leaves.
Tree = Any


def decide(tree: Tree, facts: Mapping[str, float]) -> Any:
    while isinstance(tree, list) and len(tree) == 4:
        feature, limit, at_most, above = tree
        tree = at_most if facts[feature] <= limit else above
    return tree
