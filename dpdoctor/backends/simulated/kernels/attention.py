"""Scaled dot-product attention: CUDA's choice of backend, and the memory of the fused ones."""

from __future__ import annotations

import functools
import math
import os
from typing import Any, Literal

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dpdoctor.backends.simulated.kernels.devices import common_device
from dpdoctor.backends.simulated.kernels.registry import composite, find_op
from dpdoctor.backends.simulated.kernels.work import launch_as, operand
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.tensors import new_tensor
from dpdoctor.backends.simulated.values import lazy
from dpdoctor.backends.simulated.values.randomness import draw_seed
from dpdoctor.backends.simulated.values.reference import gradients_of
from dpdoctor.backends.tensors import size_of
from dpdoctor.hardware import kernels

Fused = Literal["cudnn", "flash", "efficient"]
Tensor = torch.Tensor

OPS: dict[Fused, str] = {
    "cudnn": "_scaled_dot_product_cudnn_attention",
    "flash": "_scaled_dot_product_flash_attention",
    "efficient": "_scaled_dot_product_efficient_attention",
}
_HALVES = (torch.float16, torch.bfloat16)
_MASK_ALIGNMENT = 8
_math = torch.ops.aten._scaled_dot_product_attention_math


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def choose(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, gqa: bool) -> Fused | None:
    """Choose the backend as CUDA does. None is the math one, which alone stores the whole attention matrix."""
    tensors, capability, switches = (query, key, value), machine.model.capability, torch.backends.cuda
    if any(t.dim() != 4 or t.stride(-1) != 1 or t.numel() == 0 or t.shape[0] != query.shape[0] for t in tensors):
        return None
    grouped = key.shape[1] != query.shape[1]
    if grouped and not gqa:
        return None
    head, value_head = query.shape[-1], value.shape[-1]
    half = query.dtype in _HALVES and capability >= (8, 0)
    mask_learns = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    prefers_cudnn = capability[0] in (9, 10) and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    cudnn = (
        switches.cudnn_sdp_enabled()
        and half
        and not mask_learns
        and head % 8 == value_head % 8 == 0
        and max(head, value_head) <= (256 if capability == (9, 0) else 128)
        and key.shape[2] > 1
        and not torch.are_deterministic_algorithms_enabled()
    )
    if cudnn and prefers_cudnn:
        return "cudnn"
    square = query.shape[2] == key.shape[2]
    if switches.flash_sdp_enabled() and half and mask is None and head == value_head <= 256 and (square or not causal):
        return "flash"
    alignment = 16 // query.element_size()
    if (
        switches.mem_efficient_sdp_enabled()
        and (half or query.dtype in (torch.float32, torch.float16))
        and not grouped
        and head % alignment == value_head % alignment == 0
        and (mask is None or mask.stride(-1) == 1)
    ):
        return "efficient"
    if switches.math_sdp_enabled():
        return None
    if not cudnn:
        raise RuntimeError("No available kernel. Aborting execution.")
    return "cudnn"


@composite("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    common_device("attention", [("query", query), ("key", key), ("value", value), ("attn_mask", attn_mask)])
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            "Expected query, key, and value to have the same dtype, but got query.dtype: "
            f"{query.dtype} key.dtype: {key.dtype} and value.dtype: {value.dtype} instead."
        )
    backend = choose(query, key, value, attn_mask, is_causal, enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -math.inf))
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    # Function transforms cannot see through the fused kernels' stand-in.
    backend = None if torch._C._are_functorch_transforms_active() else backend
    if backend is None or query.shape[-1] != key.shape[-1] or key.shape[2] != value.shape[2]:
        return _math(query, key, value, attn_mask, **options)[0]  # type: ignore[no-any-return]
    if attn_mask is not None:
        if backend == "efficient" and any(step % _MASK_ALIGNMENT for step in attn_mask.stride()[:-1]):
            length = attn_mask.shape[-1]
            attn_mask = functional.pad(attn_mask, (0, _MASK_ALIGNMENT - length % _MASK_ALIGNMENT))[..., :length]
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    # A subclass, such as DTensor, must see the op to run it on the tensors that it wraps.
    if is_fake(query) or any(map(is_traceable_wrapper_subclass, (query, key, value))):
        return _call_op(backend, query, key, value, attn_mask, dropout_p, is_causal, scale)  # type: ignore[no-any-return]
    return _FusedAttention.apply(query, key, value, attn_mask, backend, options)  # type: ignore[no-any-return, no-untyped-call]


def _call_op(backend: Fused, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any) -> Any:
    """Call the op that CUDA calls, so that a tracer records it. `attention_ops` has the kernels."""
    *options, scale = rest
    op = find_op(OPS[backend])
    if backend != "flash":
        trains = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
        return op(query, key, value, mask, trains, *options, scale=scale)[0]
    head = query.shape[-1]
    if head % 8 == 0:
        return op(query, key, value, *options, scale=scale)[0]
    padded = (functional.pad(t, (0, -head % 8)) for t in (query, key, value))
    return op(*padded, *options, scale=scale or head**-0.5)[0][..., :head]


def _heads_inside(like: Tensor, width: int) -> Tensor:
    """Allocate a tensor of shape (batch, heads, length, width), stored with the heads inside the length."""
    batch, heads, length, _ = like.shape
    strides = length * heads * width, width, heads * width, 1
    return new_tensor(like.get_device(), (batch, heads, length, width), like.dtype, strides)


def _shaped_like(like: Tensor, width: int, backend: Fused) -> Tensor:
    """Allocate a result with its axes stored in the order of an operand's, as Flash and cuDNN do."""
    if backend == "efficient":
        return _heads_inside(like, width)
    shape, strides, step = (*like.shape[:3], width), [1] * 4, width
    for axis in sorted((2, 1, 0), key=like.stride):
        strides[axis], step = step, step * shape[axis]
    return new_tensor(like.get_device(), shape, like.dtype, strides)


def on_cpu(options: dict[str, Any], seed: int | None, *operands: Tensor | None) -> list[Tensor]:
    state = torch.default_generator.get_state()
    try:
        # The backward pass runs this again, and must drop the same weights.
        torch.default_generator.manual_seed(seed or 0)
        return [_math(*operands, **options)[0]]
    finally:
        torch.default_generator.set_state(state)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, backend: Fused, options: Any
    ) -> Tensor:
        device, (batch, heads, length, _) = query.get_device(), query.shape
        result = _shaped_like(query, value.shape[-1], backend)
        kept = []
        if any(ctx.needs_input_grad):
            rows = _round_up(length, 32) if backend == "efficient" else length
            kept.append(new_tensor(device, (batch, heads, rows), torch.float32))
            # The random generator's seed and offset.
            kept += [new_tensor(device, (), torch.int64) for _ in range(0 if backend == "efficient" else 2)]
        ctx.save_for_backward(query, key, value, mask, result, *kept)
        ctx.backend = backend
        ctx.compute = functools.partial(on_cpu, options, draw_seed(device) if options["dropout_p"] else None)
        compute_forward(backend, [query, key, value, mask], result, ctx.compute)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *operands, result = ctx.saved_tensors[:5]
        return *run_backward(ctx.backend, gradient, operands, result, ctx.compute, ctx.needs_input_grad[3]), None, None


def _flops(query: Tensor, key: Tensor, value: Tensor) -> int:
    return 2 * math.prod(query.shape[:3]) * key.shape[2] * (query.shape[-1] + value.shape[-1])


def _launch(backend: Fused, backward: bool, operands: list[Any], compute: Any) -> None:
    (query, key, _, mask), options = operands, compute.args[0]
    facts = operand(query), operand(key), bool(options["is_causal"]), mask is not None, bool(options["dropout_p"])
    launch_as(query.get_device(), operands[:3], kernels.attention, backend, backward, *facts)


def compute_forward(backend: Fused, operands: list[Any], result: Tensor, compute: Any) -> None:
    """Charge the forward kernel and define its result. `operands` are the query, the key, the value and the mask."""
    flops = _flops(*operands[:3])
    _launch(backend, False, operands, compute)
    lazy.define("attention", [result], compute, operands, flops=flops)


def run_backward(
    backend: Fused, gradient: Tensor, operands: list[Any], result: Tensor, compute: Any, mask_learns: bool
) -> list[Tensor | None]:
    """Return the gradients of the query, the key, the value and the mask."""
    (query, key, _, mask), device = operands, result.get_device()
    copied = [gradient, result] if backend != "cudnn" else []
    with machine.scratch(device, *(size_of(t) for t in copied if not t.transpose(1, 2).is_contiguous())):
        found: list[Tensor | None] = [_shaped_like(t, t.shape[-1], backend) for t in operands[:3]]
        found.append(new_tensor(device, mask.shape, mask.dtype) if mask_learns else None)
        _take_backward_scratch(backend, query, key, result)
    _launch(backend, True, operands, compute)

    def real(incoming: Tensor, *inputs: Any) -> Any:
        if mask_learns:
            return gradients_of(compute, inputs, [incoming])
        return gradients_of(lambda *three: compute(*three, inputs[3]), inputs[:3], [incoming])

    lazy.define_gradients(found, real, [gradient, *operands])
    return found


def _take_backward_scratch(backend: Fused, query: Tensor, key: Tensor, result: Tensor) -> None:
    """Allocate the backward pass's scratch space: the query's gradient in float32, and a number for each row."""
    device, (batch, heads, length, head) = query.get_device(), query.shape
    rows = batch * heads
    ungrouped = 2 * [rows * key.shape[2] * head * key.element_size()] if key.shape[1] != heads else []
    if backend == "efficient":
        if query.dtype == torch.float32:
            machine.use_briefly(device, size_of(result), 4 * rows * length)
        tile = 4 * 64 * 64 + 16
        machine.use_briefly(device, 4 * rows * length, rows * -(-length // 64) * -(-head // 64) * tile)
    elif backend == "flash":
        padded = 4 * rows * _round_up(length, 128)
        machine.use_briefly(device, padded, padded * _round_up(head, 32), *ungrouped)
    else:
        machine.use_briefly(device, 4 * rows * length * (head + 1) + 256 + sum(ungrouped))
