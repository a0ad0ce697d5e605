"""The fast paths that `nn.MultiheadAttention` and `nn.TransformerEncoder` take when nothing needs a gradient.

Unlike training, they store the whole attention matrix whenever there is a mask.
"""

from __future__ import annotations

import math
import threading
from typing import Any

import torch
from torch.nn import functional

from dpdoctor.backends.simulated.kernels.registry import composite, kernel
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.tensors import is_virtual

Tensor = torch.Tensor

_PADDING_MASK = 1
# The shape of the last padding mask that CUDA would have turned into a nested tensor.
_nesting = threading.local()


@kernel("_native_multi_head_attention")
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    query, key, value = (
        functional.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    weights = hidden = None
    if mask is not None:
        hidden = (mask[:, None, None] if mask_type == _PADDING_MASK else mask).bool()
    is_nested = mask is not None and mask.shape == getattr(_nesting, "shape", None)
    if (mask is None or is_nested) and not need_weights and width // heads % 8 == 0:
        mixed = functional.scaled_dot_product_attention(query, key, value, None if hidden is None else ~hidden)
    else:
        query, key, value = (part.contiguous() for part in (query, key, value))
        weights = query.mul_((width // heads) ** -0.5) @ key.mT
        weights = (weights if hidden is None else weights.masked_fill_(hidden, -math.inf)).softmax(-1)
        mixed = weights @ value
        weights = None if not need_weights else weights.mean(1) if average_weights else weights
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@kernel("_transformer_encoder_layer_fwd")
def encode(source: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (gelu, norm_first, eps), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attention(x: Tensor) -> Tensor:
        return attend(x, x, x, width, heads, *projections, mask, False, True, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = torch._addmm_activation(layers[1], x.flatten(0, 1), layers[0].t(), use_gelu=gelu)
        return functional.linear(hidden, *layers[2:]).view(x.shape)

    for block, (weight, bias) in [(attention, norms[:2]), (feed_forward, norms[2:])]:
        if norm_first:
            source = block(functional.layer_norm(source, [width], weight, bias, eps)).add_(source)
        else:
            source = functional.layer_norm(block(source).add_(source), [width], weight, bias, eps)
    return source


@composite("_nested_tensor_from_mask_left_aligned")
def keep_the_padding(source: Tensor, mask: Tensor) -> bool:
    """Keep a padded batch dense. CUDA would use nested tensors, which virtual GPUs do not have."""
    if is_virtual(source):
        _nesting.shape = mask.shape
        machine.guess("kernel", "nn.TransformerEncoder kept the padding that CUDA drops in inference")
    return False


@kernel("_nested_tensor_from_mask", "_nested_from_padded", "_nested_tensor_from_tensor_list")
def refuse_nesting(*args: Any, **kwargs: Any) -> None:
    machine.refuse("nested tensors", "virtual GPUs have no kernels for them")
