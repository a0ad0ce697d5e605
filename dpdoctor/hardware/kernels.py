"""Describes an op's kernels by what decides their time. The simulator and the tool that fits the times share this."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

Precision = Literal["float32", "tf32", "half"]
# What the costs of launching are given for.
Family = Literal["product", "convolution", "attention", "recurrent", "batch_norm", "list", "generated", "other"]

# These read only what their indices pick from their first operand.
_SPARSE_READERS = {"index_select", "index", "gather", "embedding", "nll_loss_forward", "nll_loss2d_forward"}
_SAME_KERNELS = {
    "clone": "copy_", "_to_copy": "copy_", "cudnn_batch_norm": "native_batch_norm",
    "_native_batch_norm_legit": "native_batch_norm", "cudnn_batch_norm_backward": "native_batch_norm_backward",
}  # fmt: skip
# Up to this width torch has cuDNN run all the time steps of a layer in one kernel.
_MAX_PERSISTENT_WIDTH = {4: 128, 3: 192, 1: 384}


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    is_bfloat16: bool = False

    @property
    def elements(self) -> int:
        """Return how many are in memory. An expanded tensor has fewer than its shape says."""
        return math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride or not size)

    @property
    def layout(self) -> list[tuple[int, int]]:
        return [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]

    @property
    def is_dense(self) -> bool:
        return 1 + sum((size - 1) * stride for size, stride in self.layout) == math.prod(self.shape)


class Kernel(NamedTuple):
    """The kernels of one op."""

    family: Family
    # The fitted models that apply, each a correction to those before it.
    models: tuple[str, ...]
    flops: float
    traffic_bytes: float
    # How many numbers it works out side by side.
    outputs: float
    precision: Precision
    # What else the models decide by.
    facts: dict[str, float]
    # The tensors in its lists, and the time steps that it launches one by one. Each costs the host.
    listed: int = 0
    cells: int = 0


def _alignment(*sizes: int) -> int:
    """Return the largest power of two, up to 128, that divides all the sizes."""
    return math.gcd(128, *sizes)


def product(left: Operand, right: Operand, has_addend: bool, precision: Precision) -> Kernel:
    """Describe a product of matrices, of batches of them or of vectors."""
    count, inner = math.prod(left.shape[:-2]), left.shape[-1]
    rows, columns = (left.shape[-2] if len(left.shape) > 1 else 1), (right.shape[-1] if len(right.shape) > 1 else 1)
    outputs = count * rows * columns
    facts: dict[str, float] = {
        "count": count, "rows": rows, "columns": columns, "inner": inner, "narrowest": min(rows, columns),
        "left_transposed": left.strides[-1] != 1, "right_transposed": right.strides[-1] != 1, "addend": has_addend,
        "aligned_bytes": left.itemsize * _alignment(*(max(x.strides[-2:]) for x in (left, right)), columns),
    }  # fmt: skip
    traffic = left.itemsize * (left.elements + right.elements + outputs)
    return Kernel("product", ("product",), 2 * outputs * inner, traffic, outputs, precision, facts)


def convolution(
    direction: str,
    shapes: Sequence[Sequence[int]],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    transposed: bool,
    operand: Operand,
    channels_last: bool,
    precision: Precision,
) -> Kernel:
    """Describe the `forward` pass, or the gradient of the `input` or the `weight`.

    `shapes` are those of the input, the weight and the output. `operand` gives the type.
    """
    source, weight, result = shapes
    if transposed:
        source, result = result, source
        direction = {"forward": "input", "input": "forward"}.get(direction, direction)
    window = math.prod(weight[2:])
    facts: dict[str, float] = {
        "batch": source[0], "dims": len(source) - 2, "width": result[-1], "pixels": math.prod(result[2:]),
        "channels_in": weight[1], "channels_out": weight[0] // groups, "groups": groups, "window": window,
        "inner": weight[1] * window, "stride": max(stride), "dilation": max(dilation), "channels_last": channels_last,
        "aligned_in": _alignment(weight[1]), "aligned_out": _alignment(weight[0] // groups),
        "aligned_groups": _alignment(groups), "bfloat16": operand.is_bfloat16,
    }  # fmt: skip
    is_depthwise = groups > 1 and weight[1] == 1
    if is_depthwise:
        # Tensor cores have no part in these.
        precision, facts["itemsize"] = "float32", operand.itemsize
    name = f"{'depthwise' if is_depthwise else 'convolution'} {direction}"
    flops, traffic = 2 * math.prod(result) * weight[1] * window, operand.itemsize * sum(map(math.prod, shapes))
    outputs = math.prod({"forward": result, "input": source, "weight": weight}[direction])
    return Kernel("convolution", (name,), flops, traffic, outputs, precision, facts)


def attention(
    backend: str, backward: bool, query: Operand, key: Operand, causal: bool, masked: bool, drops: bool
) -> Kernel:
    """Describe fused attention. `backend` is `flash`, `efficient` or `cudnn`."""
    *_, length, head = query.shape
    keys = key.shape[-2]
    flops = (10 if backward else 4) * math.prod(query.shape) * keys / (2 if causal else 1)
    traffic = (4 if backward else 2) * query.itemsize * (math.prod(query.shape) + math.prod(key.shape))
    facts: dict[str, float] = {
        "backend": ("efficient", "flash", "cudnn").index(backend), "backward": backward, "length": length,
        "keys": keys, "head": head, "causal": causal, "masked": masked, "drops": drops,
    }  # fmt: skip
    precision: Precision = "half" if query.itemsize < 4 else "float32"
    return Kernel("attention", ("attention",), flops, traffic, math.prod(query.shape), precision, facts)


def recurrent(
    backward: bool, gates: int, width: int, steps: int, batch: int, stacked: int, weights: int, precision: Precision
) -> Kernel:
    """Describe cuDNN's RNN. `stacked` is its layers times its directions, and `weights` counts numbers."""
    cells, passes, itemsize = steps * stacked, 1 + backward, 2 if precision == "half" else 4
    is_persistent = width <= _MAX_PERSISTENT_WIDTH[gates]
    facts: dict[str, float] = {
        "backward": backward, "gates": gates, "width": width, "batch": batch, "stacked": stacked,
        "persistent": is_persistent, "aligned": _alignment(width),
    }  # fmt: skip
    traffic = itemsize * cells * gates * width * (4 * passes * batch + width * (not is_persistent))
    flops, launched = 2 * passes * steps * batch * weights, 0 if is_persistent else cells
    return Kernel("recurrent", ("recurrent",), flops, traffic, batch * width, precision, facts, cells=launched)


def names_last(dim: object, dims: int) -> bool:
    """Return whether an op's `dim` argument names the last of an operand's dimensions."""
    return any(each in (-1, dims - 1) for each in (dim if isinstance(dim, list | tuple) else [dim]))


def streaming(name: str, operands: Sequence[Operand], along_last: bool = False) -> Kernel:
    """Describe an op that does little but read and write its operands, of which its results come last."""
    name = _SAME_KERNELS.get(name, name)
    operands = [x for x in operands[name in _SPARSE_READERS :] if x.elements] or [Operand((), (), 4)]
    traffic = sum(x.elements * x.itemsize for x in operands)
    largest = max(operands, key=lambda x: (math.prod(x.shape), x.elements))
    shape, outputs = largest.shape or (1,), math.prod(largest.shape)
    is_list = name.startswith(("_foreach_", "_amp_foreach_", "_fused_ada", "_fused_sgd"))
    facts: dict[str, float] = {"itemsize": largest.itemsize, "operands": len(operands), "in_place": name.endswith("_")}
    if is_list:
        return Kernel("list", ("list", name), 0, traffic, traffic / largest.itemsize, "float32", facts, len(operands))
    whole = [x for x in operands if math.prod(x.shape) == outputs]
    facts |= {
        "bfloat16": largest.is_bfloat16, "dims": len(shape), "first": shape[0], "last": shape[-1],
        "second": shape[min(1, len(shape) - 1)], "aligned": _alignment(shape[-1]), "along_last": along_last,
        "dense": all(x.is_dense for x in whole), "same_layout": all(x.layout == largest.layout for x in whole),
        "same_type": all(x.itemsize == largest.itemsize for x in whole), "whole": len(whole),
        "broadcasts": any(1 < x.elements < outputs for x in operands),
        "last_is_adjacent": all(x.strides[-1:] == (1,) or x.shape[-1:] in [(), (1,)] for x in whole),
        "shrinks": outputs / operands[-1].elements, "last_result": operands[-1].elements,
    }  # fmt: skip
    family: Family = "generated" if name.startswith("triton") else "batch_norm" if "batch_norm" in name else "other"
    if family == "batch_norm":
        # Its last result already counts the channels.
        facts["second"] = 0
    models = ("generated" if family == "generated" else "pointwise", name)
    return Kernel(family, models, 0, traffic, outputs, "float32", facts)
