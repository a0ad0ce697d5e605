"""Ops that torch puts together differently for CUDA than for other backends."""

from __future__ import annotations

import functools
from typing import Any

import torch

from dpdoctor.backends.simulated.kernels.copies import copy_from, copy_values
from dpdoctor.backends.simulated.kernels.registry import built_in, composite, kernel
from dpdoctor.backends.simulated.kernels.storage import on_cpu_kernel
from dpdoctor.backends.simulated.kernels.work import launch, operand
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.tensors import layout_for
from dpdoctor.backends.simulated.values import lazy
from dpdoctor.backends.simulated.values.contents import is_dense

aten = torch.ops.aten
Tensor = torch.Tensor


def _softmax(op: Any, tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """Compute a softmax as CUDA does, from float16 to float32 without a converted copy of the input."""
    if tensor.dtype == torch.float16 and dtype == torch.float32:
        return op(tensor, dim, True)
    return op(tensor if dtype is None else tensor.to(dtype), dim, False)


composite("softmax.int")(functools.partial(_softmax, aten._softmax.default))
composite("log_softmax.int")(functools.partial(_softmax, aten._log_softmax.default))


@composite("rms_norm")
def rms_norm(tensor: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    if tensor.is_complex() or (weight is not None and weight.dtype != tensor.dtype):
        return aten._fused_rms_norm.default.decompose(tensor, shape, weight, eps)[0]
    if list(tensor.shape[-len(shape) :]) != list(shape):
        raise RuntimeError(f"Given normalized_shape={shape}, but got input of size {list(tensor.shape)}")
    return aten._fused_rms_norm.default(tensor.contiguous(), shape, weight, eps)[0]


@composite("group_norm")
def group_norm(tensor: Tensor, *args: Any) -> Any:
    """Make the input contiguous first, since CUDA's kernel has no channels-last form."""
    return built_in("group_norm")(tensor.contiguous(), *args)


@composite("batch_norm")
def batch_norm(tensor: Tensor, weight: Tensor | None, bias: Tensor | None, *args: Any) -> Any:
    """Copy an input with gaps or swapped axes first, as cuDNN does. The copy is kept for the backward pass."""
    in_cudnn = args[-1] and tensor.dim() > 2 and tensor.dtype != torch.bfloat16
    if in_cudnn and weight is not None and bias is not None and not tensor.is_contiguous():
        tensor = tensor.contiguous(memory_format=layout_for(tensor))
    return built_in("batch_norm")(tensor, weight, bias, *args)


# One recipe serves the CPU and CUDA, and chooses between a dense and a sparse gradient.
kernel("_embedding_bag_backward")(functools.partial(on_cpu_kernel, aten._embedding_bag_backward.default))


@kernel("_foreach_copy_")
def copy_each(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    pairs = list(zip(targets, sources, strict=True))
    if not _copies_at_once(targets, sources):
        for target, source in pairs:
            copy_from(source, target, non_blocking)
        return
    launch(targets[0].get_device(), [*sources, *targets], "_foreach_copy_")
    for target, source in pairs:
        if target.numel():
            copy_values(source, target)


def _copies_at_once(targets: list[Tensor], sources: list[Tensor]) -> bool:
    """Return whether torch takes its fused kernel: on one GPU, with one type for each list and matching layouts."""
    devices = {tensor.get_device() for tensor in (*targets, *sources)}
    if len(devices) != 1 or -1 in devices or any(len({x.dtype for x in each}) > 1 for each in (targets, sources)):
        return False
    pairs = zip(targets, sources, strict=True)
    return all(x.shape == y.shape and operand(x).layout == operand(y).layout and is_dense(x) for x, y in pairs)


@kernel("_amp_foreach_non_finite_check_and_unscale_")
def unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Unscale gradients. Made-up ones never overflow, so a GradScaler skips no step."""
    if machine.settings.real_values:
        for gradient in gradients:
            lazy.define("unscale", [gradient, found_inf], _unscaled, [gradient, found_inf, inverse_scale])
    launch(found_inf.get_device(), gradients, "_amp_foreach_non_finite_check_and_unscale_")


def _unscaled(gradient: Tensor, found_inf: Tensor, inverse_scale: Tensor) -> list[Tensor]:
    return [gradient * inverse_scale.reshape(()), found_inf.masked_fill(~gradient.isfinite().all(), 1.0)]


@kernel("_assert_async", "_assert_async.msg")
def assert_later(condition: Tensor, message: str = "") -> None:
    """Do nothing. On CUDA a failure would surface at some later call, and made-up values must not cause one."""


@kernel("_linalg_check_errors")
def check_factorisation(info: Tensor, name: str, *, is_matrix: bool) -> None:
    """Check a factorisation only if its values are exact. A made-up matrix may be singular."""
    values, exact = lazy.read(info)
    machine.clock.synchronise(info.get_device())
    if exact:
        aten._linalg_check_errors(values, name, is_matrix=is_matrix)


@kernel("quantize_per_tensor", "quantize_per_tensor.tensor_qparams", "quantize_per_channel")
def quantize(*args: Any) -> None:
    machine.refuse("quantized tensors", "virtual GPUs have no kernels for them")
