"""Fits the kernel model and the host's costs to a folder of measurements. Needs scikit-learn, and no GPU."""

import argparse
import json
import statistics
import zlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from scipy.optimize import nnls  # type: ignore[import-untyped]
from sklearn.tree import DecisionTreeRegressor  # type: ignore[import-not-found]

from dpdoctor.hardware import host, kernel_times
from dpdoctor.hardware.kernels import Family, Kernel
from dpdoctor.hardware.trees import Tree

from .rows import Row, kernel_of, read, seconds_of

_RATE = 0.2
_MIN_SAMPLES = 20
# The ops that `pointwise` is fitted to. It stands for every op that has no model of its own.
_POINTWISE = {"add", "add_", "mul", "div", "sub", "copy_", "relu_", "threshold_backward", "gelu", "gelu_backward"}
# These only made the sweep's inputs.
_LEFT_OUT = {"randn", "randn_like", "randint", "_cudnn_rnn_flatten_weight"}


class Sample(NamedTuple):
    kernel: Kernel
    seconds: float
    weight: float
    job: str


def _samples(jobs: list[Row]) -> list[Sample]:
    repeats: dict[str, list[tuple[Row, str]]] = defaultdict(list)
    for job in jobs:
        for row in job["ops"]:
            if row["op"] not in _LEFT_OUT:
                repeats[json.dumps([row["op"], row["arguments"], row["tf32"]])].append((row, job["job"]))
    samples = []
    for (row, job), *others in repeats.values():
        seconds = statistics.median(seconds_of(each) for each, _ in [(row, job), *others])
        # Long kernels decide a step, and real networks' shapes are the likely ones.
        weight = min(seconds, 5e-4) ** 0.4 * (1 if job.startswith(("layers", "typical")) else 2)
        samples.append(Sample(kernel_of(row), seconds, weight, job))
    return samples


def _nested(tree: Any, node: int, names: list[str], leaves: dict[int, int]) -> Tree:
    if tree.children_left[node] < 0:
        return leaves[node]
    sides = [_nested(tree, side[node], names, leaves) for side in (tree.children_left, tree.children_right)]
    return [names[tree.feature[node]], tree.threshold[node], *sides]


def _shortened(tree: Tree) -> Tree:
    """Return the tree with limits of three digits, each on the features' own scale."""
    if not isinstance(tree, list):
        return tree
    limit = float(f"{np.expm1(tree[1]):.3g}")
    return [tree[0], int(limit) if limit.is_integer() else limit, *map(_shortened, tree[2:])]


def _boost(samples: list[Sample], models: dict[str, list[Tree]]) -> list[Tree]:
    """Return trees that correct what `models` say of the samples, so that sums of times come out right."""
    facts = [kernel_times.features(sample.kernel) for sample in samples]
    names, weights = list(facts[0]), np.array([sample.weight for sample in samples])
    table = np.log1p(np.array([[each[name] for name in names] for each in facts], float))
    ratios = np.array([sample.seconds / kernel_times.fitted_seconds(sample.kernel, models) for sample in samples])
    trees: list[Tree] = [round(1000 * np.average(np.log(ratios), weights=weights))]
    ratios /= np.exp(trees[0] / 1000)
    if np.average(np.abs(np.log(ratios)), weights=weights) < 0.07:
        return trees
    size = int(np.clip(len(samples) ** 0.5 / 2.5, 4, 20))
    for turn in range(int(np.clip(len(samples) ** 0.5 * (1 if models else 2.5), 8, 90))):
        fitted = DecisionTreeRegressor(max_leaf_nodes=size, min_samples_leaf=3, max_features=0.7, random_state=turn)
        places = fitted.fit(table, np.log(ratios), weights).apply(table)
        leaves = {leaf: round(1000 * _RATE * fitted.tree_.value[leaf].item()) for leaf in set(places)}
        ratios /= np.exp(np.array([leaves[place] for place in places]) / 1000)
        trees.append(_shortened(_nested(fitted.tree_, 0, names, leaves)))
    trees[0] += round(1000 * np.log(np.average(ratios, weights=weights)))
    return trees


def fit_kernels(samples: list[Sample]) -> dict[str, list[Tree]]:
    models: dict[str, list[Tree]] = {}
    for level in range(2):
        groups = defaultdict(list)
        for sample in samples:
            names = sample.kernel.models
            if len(names) > level and (level or names[0] != "pointwise" or names[1] in _POINTWISE):
                groups[names[level]].append(sample)
        models |= {name: _boost(group, models) for name, group in groups.items() if len(group) >= _MIN_SAMPLES}
    return dict(sorted(models.items()))


def _print_errors(samples: list[Sample]) -> None:
    """Fit to four jobs in five, and print the errors on the others' ops."""
    held_out = [sample for sample in samples if zlib.crc32(sample.job.encode()) % 5 == 0]
    models = fit_kernels([sample for sample in samples if zlib.crc32(sample.job.encode()) % 5])
    factors = defaultdict(list)
    for kernel, seconds, *_ in held_out:
        ratio = kernel_times.fitted_seconds(kernel, models) / seconds
        factors["depthwise" if "depthwise" in kernel.models[0] else kernel.family].append(max(ratio, 1 / ratio))
    print("| Kernels | Ops | Median | Nine in ten |\n|---|--:|--:|--:|")
    for name, found in sorted(factors.items()):
        print(f"| {name} | {len(found):,} | {np.median(found):.2f}× | {np.quantile(found, 0.9):.2f}× |")


def _fit_thread(jobs: list[Row], phases: list[str], has_start: bool) -> dict[str, float]:
    """Return the microseconds for each thing that one thread does, by least squares on relative errors."""
    counts, times = [], []
    for job in jobs:
        for phase in phases:
            found = [kernel_of(row) for row in job["ops"] if row["phase"] == phase]
            others = {"listed": sum(x.listed for x in found), "cell": sum(x.cells for x in found), "start": has_start}
            counts.append({**Counter(x.family for x in found), **others})
            times.append(1e6 * job["seconds"][phase])
    names = [*get_args(Family), "listed", "cell", "start"]
    table = np.array([[count.get(name, 0) for name in names] for count in counts]) / np.array(times)[:, None]
    # Some families nearly always come together, so each is drawn a little towards the cost of any other op.
    pulls = np.eye(len(names))[: len(get_args(Family))]
    pulls[:, names.index("other")] -= 1
    pulls *= [[0.008 if name in ("product", "convolution", "batch_norm") else 0.0002] for name in get_args(Family)]
    found = nnls(np.vstack([table, pulls]), np.r_[np.ones(len(table)), np.zeros(len(pulls))])[0]
    return {name: round(float(cost), 1) for name, cost in zip(names, found, strict=True)}


def fit_host(counted: list[Row], timed: list[Row]) -> dict[str, Any]:
    """`counted` has each job's ops. `timed` may hold a job several times, and then their median is taken."""
    laps = defaultdict(list)
    for job in timed:
        laps[job["job"]].append(job["seconds"])
    probes = [job["probe"] for job in timed if "probe" in job]
    jobs = [
        job | {"seconds": {phase: statistics.median(x[phase] for x in laps[job["job"]]) for phase in probes[0]}}
        for job in counted
        if job["job"] in laps
    ]
    return {
        "forward": _fit_thread(jobs, ["forward", "update"], has_start=False),
        "backward": _fit_thread(jobs, ["backward"], has_start=True),
        "probe": {phase: round(1e6 * statistics.median(x[phase] for x in probes)) for phase in probes[0]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["kernels", "host"])
    parser.add_argument("--errors", action="store_true", help="also print the kernel model's errors on unseen ops")
    args = parser.parse_args()
    counted = read(args.folder / "host-ops.jsonl.xz")
    if args.only != "kernels":
        found = fit_host(counted, read(args.folder / "host.jsonl.xz"))
        Path(host.__file__).with_suffix(".json").write_text(json.dumps(found, indent=1) + "\n")
    if args.only != "host":
        swept = [job for name in ("kernels", "typical-layers") for job in read(args.folder / f"{name}.jsonl.xz")]
        samples = _samples(swept + counted)
        text = json.dumps(fit_kernels(samples), separators=(",", ":"))
        Path(kernel_times.__file__).with_suffix(".json").write_text(text + "\n")
        if args.errors:
            _print_errors(samples)


if __name__ == "__main__":
    main()
