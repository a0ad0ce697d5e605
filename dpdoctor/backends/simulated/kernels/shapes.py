"""Works out an op's results' shapes without its values, by running it on meta tensors."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dpdoctor.backends.simulated.kernels.signature import Signature, map_tensors
from dpdoctor.backends.simulated.tensors import META, is_virtual
from dpdoctor.backends.simulated.values import lazy

_MAX_CACHED = 20_000
_BAG_MAX = 2


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class NoShapeRule(Exception):
    def __init__(self, complaint: str | None = None) -> None:
        # What the meta kernel said, if there is one and it refused the arguments.
        self.complaint = complaint


_cache: OrderedDict[Any, Any] = OrderedDict()


def _like(name: str) -> Callable[[dict[str, Any]], Any]:
    return lambda args: torch.empty_like(args[name], memory_format=torch.contiguous_format)


def _gru_cell(args: dict[str, Any]) -> Any:
    hidden = args["hx"]
    return hidden.new_empty(hidden.shape), hidden.new_empty(len(hidden), 5 * hidden.shape[1])


def _gru_cell_backward(args: dict[str, Any]) -> Any:
    gradient, (batch, width) = args["grad_hy"], args["grad_hy"].shape
    biases = [gradient.new_empty(3 * width) if args["has_bias"] else None for _ in range(2)]
    return *(gradient.new_empty(batch, 3 * width) for _ in range(2)), gradient.new_empty(batch, width), *biases


def _per_channel(count: int) -> Callable[[dict[str, Any]], Any]:
    return lambda args: tuple(
        args["input"].new_empty(args["input"].shape[1], dtype=torch.float32) for _ in range(count)
    )


def _ctc_loss(args: dict[str, Any]) -> Any:
    scores, longest = args["log_probs"], max(args["target_lengths"], default=0)
    steps, batch, _ = scores.shape
    return scores.new_empty(batch), scores.new_empty(batch, steps, 2 * longest + 1)


def _rms_norm(args: dict[str, Any]) -> Any:
    tensor, inner = args["input"], len(args["normalized_shape"])
    scale = (*tensor.shape[:-inner], *[1] * inner)
    return tensor.new_empty(tensor.shape), tensor.new_empty(scale, dtype=torch.promote_types(tensor.dtype, torch.float))


def _rms_norm_backward(args: dict[str, Any]) -> Any:
    pairs = zip((args["input"], args["weight"]), args["output_mask"], strict=True)
    return tuple(like.new_empty(like.shape) if wanted and like is not None else None for like, wanted in pairs)


def _embedding_bag(args: dict[str, Any]) -> Any:
    weight, indices, offsets = args["weight"], args["indices"], args["offsets"]
    shape = len(offsets) - args["include_last_offset"], weight.shape[1]
    largest = indices.new_empty(shape if args["mode"] == _BAG_MAX else 0)
    return weight.new_empty(shape), indices.new_empty(len(indices)), indices.new_empty(len(offsets)), largest


# For ops whose meta kernel is missing, or disagrees with CUDA's.
_RULES: dict[str, Callable[[dict[str, Any]], Any]] = {
    "_ctc_loss": _ctc_loss,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "log_sigmoid_forward": lambda args: (torch.empty_like(args["self"]), args["self"].new_empty(0)),
    "log_sigmoid_backward": lambda args: torch.empty_like(args["grad_output"]),
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
    "_ctc_loss_backward": _like("log_probs"),
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "_masked_softmax": _like("self"),
    "_masked_softmax_backward": _like("output"),
    "_logcumsumexp": _like("self"),
    "batch_norm_stats": _per_channel(2),
    "batch_norm_gather_stats_with_counts": _per_channel(2),
    "batch_norm_backward_reduce": _per_channel(4),
    "batch_norm_elemt": lambda args: torch.empty_like(args["input"]),
    "batch_norm_backward_elemt": lambda args: torch.empty_like(args["input"]),
}


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, is_virtual(value)
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, torch._C.Generator):
        return None
    # A float never changes a shape, and 1, 1.0 and True are equal but promote differently.
    return float if isinstance(value, float) else (type(value), value)


def _to_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return META
    if isinstance(value, torch._C.Generator):
        return None
    return map_tensors(
        value, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=META) if is_virtual(t) else t
    )


def result_layouts(signature: Signature, values: list[Any]) -> Any:
    """Return the op's result with a `Layout` in the place of each tensor."""
    scales_shape = any(name.startswith("scale") or name in ("step", "end") for name in signature.parameters)
    key = signature.op, _key(values), tuple(v for v in values if isinstance(v, float)) if scales_shape else ()
    with contextlib.suppress(KeyError):
        _cache.move_to_end(key)
        return _cache[key]
    modules = len(sys.modules)
    with lazy.on_cpu():
        metas = [_to_meta(value) for value in values]
        rule = _RULES.get(signature.name) if not signature.outs else None
        try:
            result = rule(signature.named(metas)) if rule else signature.call(metas)
        except Exception as error:
            is_missing = isinstance(error, NotImplementedError) or "meta" in str(error).lower()
            raise NoShapeRule(None if is_missing else str(error)) from None
    if len(sys.modules) > modules:
        # Some meta kernels import dynamo, which leaves a cycle that holds the whole stack and so the script's tensors.
        gc.collect()
    layouts = _cache[key] = map_tensors(result, layout_of)
    if len(_cache) > _MAX_CACHED:
        _cache.popitem(last=False)
    return layouts
