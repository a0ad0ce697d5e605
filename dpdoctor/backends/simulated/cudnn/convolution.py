"""The workspace that a convolution takes from the allocator while it runs.

It has two parts: what the engine needs, mostly copies of the tensors in the layout of the tensor cores,
and buffers of partial sums. `engines` sizes both. cuDNN chooses among them with heuristics of its own,
which the decision trees in `choices.json` imitate; `tools/cudnn_sweep` fits them.
"""

import json
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from .engines import ENGINES, Direction, Problem, features, partial_sum_units

__all__ = ["Convolution", "Direction", "benchmark_bytes", "workspace_bytes"]

# A branch is [feature, limit, tree if the feature is at most the limit, tree if not]; the rest are leaves.
Tree = Any

_HOPPER = (9, 0)
# Whole-image Fourier engines that need more are seldom among the engines tried.
_LARGEST_FOURIER_BYTES = 2 << 30
_SWAPPED: dict[Direction, Direction] = {"forward": "input", "input": "forward", "weight": "weight"}


@dataclass(frozen=True)
class Convolution:
    """The shapes of a convolution, in torch's order. A 1-D convolution is given as a 2-D one of height 1."""

    input: tuple[int, ...]
    weight: tuple[int, ...]
    output: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    transposed: bool
    itemsize: int
    channels_last: bool


@lru_cache(maxsize=4096)
def workspace_bytes(conv: Convolution, direction: Direction, capability: tuple[int, int]) -> int:
    """Return the workspace of the forward call, or of the gradient of the input or of the weight.

    Only Hopper was measured. Other generations are given Hopper's choices wherever they have tensor cores
    for the type (half precision from 7.0, float32 as TF32 from 8.0). Otherwise they need no NHWC copies,
    and are given no workspace, although cuDNN may then pick Winograd or Fourier engines that have one.
    """
    has_tensor_cores = conv.itemsize <= 4 and capability >= ((8, 0) if conv.itemsize == 4 else (7, 0))
    if not has_tensor_cores or not reaches_cudnn(conv):
        return 0
    problem = as_problem(conv, direction)
    facts, trees = features(problem), _trees()[problem.direction]
    engine_bytes = ENGINES[decide(trees["engine"], facts)](problem)
    facts["engine_KiB"] = engine_bytes >> 10
    count, unit = decide(trees["partial_sums"], facts)
    return engine_bytes + int(count * partial_sum_units(problem)[unit])


def benchmark_bytes(conv: Convolution, direction: Direction) -> int:
    """Estimate what `cudnn.benchmark` takes to try the engines on Hopper, when memory is plentiful.

    It is the largest workspace among the ten engines that cuDNN ranks first.
    """
    if not reaches_cudnn(conv):
        return 0
    problem = as_problem(conv, direction)
    candidates = [workspace_bytes(conv, direction, _HOPPER)]
    if not 1 < problem.groups == problem.inputs:
        candidates.append(ENGINES["converted"](problem))
    is_plain_image = len(problem.kernel) == 2 and min(problem.kernel) > 1 and not problem.channels_last
    if is_plain_image and problem.itemsize == 4 and problem.groups == max(problem.stride + problem.dilation) == 1:
        fourier = ENGINES["fourier"](problem)
        candidates.append(fourier if fourier <= _LARGEST_FOURIER_BYTES else ENGINES["fourier tiles"](problem))
        if problem.kernel == (3, 3):
            candidates.append(ENGINES["winograd"](problem))
    return max(candidates)


def reaches_cudnn(conv: Convolution) -> bool:
    """Return whether PyTorch gives this convolution to cuDNN.

    Empty tensors need no kernel, and PyTorch has its own for depthwise NCHW convolutions. It does pass some half-
    precision depthwise ones to cuDNN; the trees tell which.
    """
    is_depthwise = 1 < conv.groups == conv.input[1] and not conv.transposed
    is_empty = 0 in conv.input or 0 in conv.output
    return not is_empty and (conv.channels_last or conv.itemsize == 2 or not is_depthwise)


def as_problem(conv: Convolution, direction: Direction) -> Problem:
    """Return the pass as cuDNN sees it. A transposed convolution is a plain one's input gradient."""
    source, result = (conv.output, conv.input) if conv.transposed else (conv.input, conv.output)
    return Problem(
        direction=_SWAPPED[direction] if conv.transposed else direction,
        batch=source[0],
        inputs=source[1],
        outputs=result[1],
        groups=conv.groups,
        input_size=source[2:],
        output_size=result[2:],
        kernel=conv.weight[2:],
        stride=conv.stride,
        padding=conv.padding,
        dilation=conv.dilation,
        itemsize=conv.itemsize,
        channels_last=conv.channels_last,
    )


def decide(tree: Tree, facts: dict[str, int]) -> Any:
    while isinstance(tree, list) and len(tree) == 4:
        feature, limit, at_most, above = tree
        tree = at_most if facts[feature] <= limit else above
    return tree


@cache
def _trees() -> dict[Direction, dict[str, Tree]]:
    trees: dict[Direction, dict[str, Tree]] = json.loads((files(__package__) / "choices.json").read_text())
    return trees
