"""Reads recorded ops as the kernel model describes them."""

import functools
import json
import lzma
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dpdoctor.hardware import kernels
from dpdoctor.hardware.kernels import Kernel, Operand, Precision

Row = dict[str, Any]

# Between kernels that are queued, the GPU idles about this long. The profiler's durations leave it out.
_GAP_MICROSECONDS = 1.0
_FACTORS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_GATES = {0: 1, 1: 1, 2: 4, 3: 3}


def read(path: Path) -> list[Row]:
    with lzma.open(path) as lines:
        return list(map(json.loads, lines))


def seconds_of(row: Row) -> float:
    return float(row["microseconds"] + _GAP_MICROSECONDS * row["kernels"]) / 1e6


def _operands(value: Any) -> Iterator[Operand]:
    if isinstance(value, dict):
        itemsize = getattr(torch, value["dtype"]).itemsize
        yield Operand(tuple(value["shape"]), tuple(value["strides"]), itemsize, value["dtype"] == "bfloat16")
    elif isinstance(value, list):
        for item in value:
            yield from _operands(item)


@functools.cache
def _parameters(op: str) -> list[list[str]]:
    """Return the parameters' names for each overload."""
    return [
        [argument.name for argument in schema.arguments]
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{op}")
    ]


def _named(row: Row) -> Row:
    names = max(_parameters(row["op"]), key=lambda names: "dim" in names, default=[])
    return dict(zip(names, row["arguments"], strict=False))


def _is_channels_last(operand: Operand) -> bool:
    return len(operand.shape) > 3 and operand.strides[1] == 1 and operand.strides[-1] > 1


def _convolution(row: Row, precision: Precision) -> Kernel:
    given = _named(row)
    source, weight, result = _operands([given["input"], given["weight"], given.get("grad_output") or row["results"]])
    direction = "forward" if row["op"] == "convolution" else "input" if given["output_mask"][0] else "weight"
    options = given["stride"], given["dilation"], given["groups"], given["transposed"]
    shapes, channels_last = [x.shape for x in (source, weight, result)], any(map(_is_channels_last, (source, weight)))
    return kernels.convolution(direction, shapes, *options, source, channels_last, precision)


def _recurrent(row: Row, precision: Precision) -> Kernel:
    given = _named(row)
    steps, batch = given["input"]["shape"][:2][:: -1 if given["batch_first"] else 1]
    weights = sum(math.prod(weight["shape"]) for weight in given["weight"])
    stacked, gates = given["num_layers"] * (1 + given["bidirectional"]), _GATES[given["mode"]]
    return kernels.recurrent(
        "backward" in row["op"], gates, given["hidden_size"], steps, batch, stacked, weights, precision
    )


def kernel_of(row: Row) -> Kernel:
    op, operands = row["op"], list(_operands([row["arguments"], row["results"]]))
    is_half = bool(operands) and operands[0].itemsize < 4
    precision: Precision = "half" if is_half else "tf32" if row["tf32"] else "float32"
    if op in _FACTORS:
        left, right = operands[_FACTORS[op] :][:2]
        return kernels.product(left, right, bool(_FACTORS[op]), precision)
    if op in ("convolution", "convolution_backward"):
        return _convolution(row, precision)
    if op in ("_cudnn_rnn", "_cudnn_rnn_backward"):
        return _recurrent(row, precision)
    given = _named(row)
    if op.startswith("_scaled_dot_product"):
        query, key = _operands([given["query"], given["key"]])
        options = given.get("is_causal"), given.get("attn_bias"), given.get("dropout_p")
        return kernels.attention(op.split("_")[4], "backward" in op, query, key, *map(bool, options))
    along_last = bool(operands) and kernels.names_last(given.get("dim"), len(operands[0].shape))
    # The simulator lists a copy's source first.
    return kernels.streaming(op, operands[::-1] if op == "copy_" else operands, along_last)
