"""Fits the trees that imitate cuDNN's choice of convolution engine. Needs scikit-learn, no GPU."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier  # type: ignore[import-not-found]

from dpdoctor.backends.simulated.cudnn import convolution
from dpdoctor.backends.simulated.cudnn.convolution import as_problem, kind_of, reaches_cudnn
from dpdoctor.backends.simulated.cudnn.engines import ENGINES, Direction, Problem, features, partial_sum_units
from dpdoctor.hardware.trees import Tree

from .records import convolution_passes, read

Floats = NDArray[np.float64]

# Errors count relative to the op's tensors plus this, so that tiny ops do not fill the trees.
SLACK_BYTES = 16 << 20
# No one shape may cost more, or a few huge Fourier workspaces would decide every split.
WORST_ERROR = 1.5
EXACT_BYTES = 4096
CHOICES = Path(convolution.__file__).with_name("choices.json")
KINDS = ["usual", "dilated", "wide"]
PARTIAL_SUMS = [
    *([kib, "KiB"] for kib in (0, 512, *range(1024, 10240, 1024), 12288, 14336, 16384, 24576, 32768)),
    *([count, "results"] for count in (*range(1, 25), 28, 32, 40, 48, 64, 80, 96, 128, 256, 512)),
]


def engine_share(sizes: dict[str, int], workspace: int) -> int:
    """How much of a measured workspace is the engine's own; the rest is partial sums."""
    for size in sizes.values():
        if abs(size - workspace) < EXACT_BYTES:
            return size
    # Workspaces with partial sums end in a few counters, so their sizes are not round.
    if workspace % 1024 == 0 and workspace > 1.5 * sizes["converted"]:
        nearest = min(sizes["winograd"], sizes["fourier"], key=lambda size: abs(size - workspace))
        if abs(nearest - workspace) < workspace / 2:
            return nearest
    for name in ("nhwc", "nhwc first layer", "nhwc unpadded", "merged groups", "converted", "direct"):
        if 0 <= workspace - sizes[name] < 20 << 20:
            return sizes[name]
    if sizes["nhwc"] <= workspace:
        return sizes["nhwc"]
    return max(size for size in sizes.values() if size <= workspace)


def sum_label(problem: Problem, size: int) -> int:
    """A class for partial sums: their number if they are copies of a large result, and else their magnitude."""
    result = partial_sum_units(problem)["results"]
    count, rest = divmod(size, result)
    if result >= 1 << 20 and count > 0 and rest < result // 16:
        return -min(count, 24)
    return (max(size, 0) >> 18).bit_length()


def grow(
    facts: list[dict[str, int]],
    labels: Floats,
    weights: Floats,
    errors: Floats,
    leaves: list[Any],
    price: float,
) -> Tree:
    """Grows a deep tree on `labels`, then keeps the leaves that each save more than `price` of `errors`.

    `errors` has a row for each pass and a column for each of `leaves`.
    """
    names = list(facts[0])
    table = np.array([list(row.values()) for row in facts], dtype=np.float32)
    classifier = DecisionTreeClassifier(criterion="entropy", min_samples_leaf=2, max_depth=28, random_state=0)
    grown = classifier.fit(table, labels, sample_weight=weights).tree_

    def prune(node: int, rows: NDArray[np.intp]) -> tuple[Tree, float]:
        totals = errors[rows].sum(axis=0)
        leaf, cost = leaves[int(totals.argmin())], float(totals.min()) + price
        if grown.children_left[node] < 0 or cost <= 2 * price:
            return leaf, cost
        feature, limit = grown.feature[node], int(grown.threshold[node])
        goes_left = table[rows, feature] <= limit
        left, left_cost = prune(grown.children_left[node], rows[goes_left])
        right, right_cost = prune(grown.children_right[node], rows[~goes_left])
        if left_cost + right_cost < cost:
            return [names[feature], limit, left, right], left_cost + right_cost
        return leaf, cost

    return prune(0, np.arange(len(table)))[0]


def fit(problems: list[Problem], workspaces: list[int], price: float) -> dict[str, Tree]:
    facts = [features(problem) for problem in problems]
    scales = np.array([[sum(problem.tensor_bytes().values()) + SLACK_BYTES] for problem in problems])
    weights = 1 - SLACK_BYTES / scales[:, 0]

    def errors(options: list[list[int]], truths: list[int]) -> Floats:
        misses: Floats = np.abs(np.array(options, float) - np.array(truths)[:, None]) / scales
        return misses.clip(max=WORST_ERROR)

    sizes = [{name: size_of(problem) for name, size_of in ENGINES.items()} for problem in problems]
    shares = [engine_share(*pair) for pair in zip(sizes, workspaces, strict=True)]
    engine_errors = errors([list(row.values()) for row in sizes], shares)
    engine_tree = grow(facts, engine_errors.argmin(axis=1), weights, engine_errors, list(ENGINES), price)

    for row, share in zip(facts, shares, strict=True):
        row["engine_KiB"] = share >> 10
    units = map(partial_sum_units, problems)
    options = [[int(count) * unit[str(name)] for count, name in PARTIAL_SUMS] for unit in units]
    sums = [total - share for total, share in zip(workspaces, shares, strict=True)]
    labels = np.array([sum_label(*pair) for pair in zip(problems, sums, strict=True)], float)
    sum_tree = grow(facts, labels, weights, errors(options, sums), PARTIAL_SUMS, price)
    return {"engine": engine_tree, "partial_sums": sum_tree}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, nargs="+")
    parser.add_argument("--price", type=float, default=0.5, help="of a leaf; higher gives smaller trees")
    parser.add_argument("--output", type=Path, default=CHOICES)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="keep the trees of the others")
    args = parser.parse_args()
    passes = [one for one in convolution_passes(read(args.measurements)) if reaches_cudnn(one.conv)]
    problems = [(as_problem(one.conv, one.direction), one.workspace) for one in passes]
    trees = json.loads(CHOICES.read_text())
    for kind, direction in itertools.product(args.kinds, get_args(Direction)):
        chosen = [pair for pair in problems if (kind_of(pair[0]), pair[0].direction) == (kind, direction)]
        fitted = fit([problem for problem, _ in chosen], [size for _, size in chosen], args.price)
        trees.setdefault(kind, {})[direction] = fitted
    args.output.write_text(json.dumps(trees, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
