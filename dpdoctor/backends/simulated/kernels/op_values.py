"""Connects an op call to the values of its results."""

from __future__ import annotations

import functools
from typing import Any

import torch

from dpdoctor.backends.simulated.kernels.references import REFERENCES
from dpdoctor.backends.simulated.kernels.signature import Signature, map_tensors, tensors_among
from dpdoctor.backends.simulated.machine import in_backward, machine
from dpdoctor.backends.simulated.tensors import CPU
from dpdoctor.backends.simulated.values import lazy, noise
from dpdoctor.backends.simulated.values.contents import ByteSource, View, constant, is_dense, write
from dpdoctor.backends.simulated.values.randomness import draw_seed

_MAX_ELEMENTS_IN_AN_EXACT_LIST = 4096
_LAYER_WEIGHTS = {"mm": (1, None), "addmm": (2, 0)}


def define_results(signature: Signature, values: list[Any], new: list[torch.Tensor], device: int, flops: int) -> None:
    written = [tensor for slot in signature.written for tensor in tensors_among(values[slot])]
    results = [*new, *written]
    if not machine.settings.real_values and _skip(signature, values, new, written):
        return
    if signature.name in ("fill_", "zero_") and _fill(values):
        return
    # What an `out=` tensor held before does not matter, and must not lengthen the chain.
    args = [
        map_tensors(value, lambda out: out.dtype) if slot in signature.outs else value
        for slot, value in enumerate(values)
    ]
    if signature.name in ("uniform_", "normal_", "random_", "exponential_", "bernoulli_"):
        lazy.forget(values[0])
    lazy.define(
        signature.name,
        results,
        functools.partial(_compute, signature),
        args,
        flops=flops,
        seed=_seed(signature, values, device),
        pointwise=signature.pointwise,
        stand_in=functools.partial(_layer_output, signature.name) if signature.name in _LAYER_WEIGHTS else None,
    )


def _skip(signature: Signature, values: list[Any], new: list[torch.Tensor], written: list[torch.Tensor]) -> bool:
    """Give noise to gradients and weight updates, on which no shape depends. Return whether this op was one."""
    results = [*new, *written]
    if not all(result.is_floating_point() for result in results):
        return False
    if signature.name.startswith(("_foreach", "_fused_adam", "_fused_sgd", "_fused_adagrad")):
        if sum(tensor.numel() for tensor in tensors_among(values)) <= _MAX_ELEMENTS_IN_AN_EXACT_LIST:
            return False
        for result in new:
            write(result, noise.positive(result.dtype, result.numel()))
        for result in written:
            lazy.mark_inexact(result)
        return True
    # With gradients on, this is a checkpoint's forward pass, which must repeat its first.
    if in_backward() and not torch.is_grad_enabled() and signature.name not in ("fill_", "zero_"):
        for result in results:
            write(result, noise.gradient(result.dtype))
        return True
    return False


def _fill(values: list[Any]) -> bool:
    tensor, value = values[0], values[1] if len(values) > 1 else 0
    if isinstance(value, torch.Tensor) or not is_dense(tensor):
        return False
    write(tensor, constant(tensor.dtype, value))
    return True


def _seed(signature: Signature, values: list[Any], device: int) -> int | None:
    return draw_seed(device, signature.named(values).get("generator")) if signature.random else None


def _layer_output(name: str, args: list[Any], result: torch.Tensor, fingerprint: int) -> ByteSource:
    weight_slot, bias_slot = _LAYER_WEIGHTS[name]
    weight, bias = args[weight_slot], None if bias_slot is None else args[bias_slot]
    return noise.layer_output(
        result.dtype, fingerprint, weight, bias if isinstance(bias, View) else None, weight.shape[0]
    )


def _call(signature: Signature, args: Any) -> tuple[Any, list[Any]]:
    """Run the op on CPU tensors without changing them. Return its result, and the values that it wrote."""
    values = list(args)
    for slot in signature.written:
        if isinstance(values[slot], torch.dtype):
            values[slot] = torch.empty(0, dtype=values[slot], device=CPU)
        else:
            values[slot] = map_tensors(values[slot], torch.clone)
    if signature.outs:
        # The dispatcher turned these into numbers, and some `out=` forms take only tensors.
        for slot in signature.tensor_slots:
            if isinstance(values[slot], bool | int | float | complex):
                exact = torch.float64 if isinstance(values[slot], float) else None
                values[slot] = torch.tensor(values[slot], dtype=exact, device=CPU)
    reference = REFERENCES.get(signature.name)
    if reference is None:
        return signature.call(values), [values[slot] for slot in signature.written]
    result = reference(*values[: signature.positional])
    return result, list(tensors_among(result)) if signature.outs else [values[slot] for slot in signature.written]


def _compute(signature: Signature, *args: Any) -> list[torch.Tensor]:
    result, written = _call(signature, args)
    each = [result] if len(signature.returns) == 1 else result or []
    new = [value for slot, value in zip(signature.returns, each, strict=True) if slot is None]
    return list(tensors_among([new, written]))


def compute_now(signature: Signature, values: list[Any], device: int) -> tuple[Any, list[Any], bool]:
    views: list[View] = []
    frozen = lazy.snapshot(values, views)
    with lazy.on_cpu(_seed(signature, values, device)):
        try:
            result, written = _call(signature, lazy.materialize(frozen))
        except RuntimeError as error:
            half = next((view.dtype for view in views if view.dtype in lazy.HALVES), None)
            if half is None or "not implemented for '" not in str(error):
                raise
            result, written = map_tensors(
                _call(signature, lazy.widened(lazy.materialize(frozen))),
                lambda found: found.to(half) if found.dtype == torch.float32 else found,
            )
    return result, written, all(view.exact for view in views)
