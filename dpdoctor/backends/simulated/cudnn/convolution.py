"""The workspace that a convolution takes from the allocator while it runs.

It has two parts: what the engine needs, mostly copies of the tensors in the layout of the tensor cores,
and buffers of partial sums. `engines` sizes both. cuDNN chooses among them with heuristics of its own,
which the decision trees in `choices.json` imitate; `tools/cudnn_sweep` fits them.
"""

import json
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.resources import files
from math import ceil

from dpdoctor.hardware.trees import Tree, decide

from .engines import ENGINES, Direction, Problem, features, partial_sum_units

__all__ = ["Convolution", "Direction", "reaches_cudnn", "workspace_bytes", "workspace_range"]

HOPPER = (9, 0)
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
    facts, trees = features(problem), _trees()[kind_of(problem)][problem.direction]
    engine_bytes = ENGINES[decide(trees["engine"], facts)](problem)
    facts["engine_KiB"] = engine_bytes >> 10
    count, unit = decide(trees["partial_sums"], facts)
    return engine_bytes + int(count * partial_sum_units(problem)[unit])


@lru_cache(maxsize=4096)
def workspace_range(
    conv: Convolution, direction: Direction, capability: tuple[int, int], pixels: int
) -> tuple[int, int]:
    """Return the least and the most workspace among the ways to fold so many pixels for a plain 2-D convolution."""
    images = {(ceil(pixels / width), width) for width in {pixels // rows for rows in range(1, pixels + 1)}}
    sizes = [workspace_bytes(conv, direction, capability)]
    for image in images:
        axes = zip(image, conv.weight[2:], conv.stride, conv.padding, conv.dilation, strict=True)
        result = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes]
        if min(result) > 0:
            other = replace(conv, input=(*conv.input[:2], *image), output=(*conv.output[:2], *result))
            sizes.append(workspace_bytes(other, direction, capability))
    return min(sizes), max(sizes)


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


def kind_of(problem: Problem) -> str:
    """Name the trees that decide for a pass. Filters that reach far get many more partial sums than others."""
    is_plain_image = len(problem.kernel) == 2 and problem.groups == max(problem.stride) == 1
    if not is_plain_image or min(problem.inputs, problem.outputs) < 16 or min(problem.kernel) == 1:
        return "usual"
    if max(problem.dilation) > 1:
        return "dilated"
    return "wide" if min(problem.kernel) >= 5 else "usual"


@cache
def _trees() -> dict[str, dict[Direction, dict[str, Tree]]]:
    text = (files(__package__) / "choices.json").read_text()
    trees: dict[str, dict[Direction, dict[str, Tree]]] = json.loads(text)
    return trees
