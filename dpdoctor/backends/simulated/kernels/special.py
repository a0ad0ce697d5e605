"""Ops that torch puts together differently for CUDA than for other back ends."""

from __future__ import annotations

import functools
from typing import Any

import torch

from dpdoctor.backends.simulated.kernels.copies import copy_from
from dpdoctor.backends.simulated.kernels.registry import composite, kernel
from dpdoctor.backends.simulated.kernels.work import launch
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.values import lazy
from dpdoctor.backends.simulated.values.reference import gradients_of

aten = torch.ops.aten
Tensor = torch.Tensor


def _softmax(op: Any, tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """CUDA goes from float16 to float32 without a converted copy of the input."""
    if tensor.dtype == torch.float16 and dtype == torch.float32:
        return op(tensor, dim, True)
    return op(tensor if dtype is None else tensor.to(dtype), dim, False)


composite("softmax.int")(functools.partial(_softmax, aten._softmax.default))
composite("log_softmax.int")(functools.partial(_softmax, aten._log_softmax.default))


@composite("rms_norm")
def rms_norm(tensor: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    if tensor.is_complex() or (weight is not None and weight.dtype != tensor.dtype):
        return aten._fused_rms_norm.default.decompose(tensor, shape, weight, eps)[0]
    return _RmsNorm.apply(tensor.contiguous(), weight, shape, eps)  # type: ignore[no-untyped-call]


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, weight: Tensor | None, shape: list[int], eps: float | None) -> Tensor:
        result = torch.empty_like(tensor)
        scale = tensor.new_empty(tensor.shape[: -len(shape)], dtype=torch.float32)
        ctx.save_for_backward(tensor, weight, scale)
        ctx.compute = lambda values, gain=None: [torch.rms_norm(values, shape, gain, eps)]
        launch(tensor.get_device(), [tensor, result])
        lazy.define("rms_norm", [result], ctx.compute, [tensor, weight])
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, compute = [tensor for tensor in ctx.saved_tensors[:2] if tensor is not None], ctx.compute
        gradient = gradient.contiguous()
        found = [torch.empty_like(tensor) for tensor in inputs]
        launch(gradient.get_device(), [gradient, *inputs, *found])
        lazy.define_gradients(found, lambda first, *rest: gradients_of(compute, rest, [first]), [gradient, *inputs])
        return *found, *[None] * (4 - len(found))


@kernel("_foreach_copy_")
def copy_each(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    for target, source in zip(targets, sources, strict=True):
        copy_from(source, target, non_blocking)


@kernel("_amp_foreach_non_finite_check_and_unscale_")
def unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Made-up gradients never overflow, so a GradScaler skips no step."""
    if machine.settings.real_values:
        for gradient in gradients:
            found_inf.masked_fill_(~gradient.isfinite().all().cpu(), 1.0)
            gradient.mul_(inverse_scale.reshape(()))
    else:
        launch(found_inf.get_device(), gradients * 2)


@kernel("_assert_async", "_assert_async.msg")
def assert_later(condition: Tensor, message: str = "") -> None:
    """On CUDA a failure would surface at some later call. Made-up values must not cause one."""
