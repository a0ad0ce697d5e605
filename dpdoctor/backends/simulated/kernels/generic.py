"""The fallback kernel. It checks devices, allocates results, advances the clock and defines the values."""

from __future__ import annotations

import functools
from typing import Any

import torch

from dpdoctor.backends.simulated.kernels import cublas, mistakes, selection, temporaries
from dpdoctor.backends.simulated.kernels.devices import device_of
from dpdoctor.backends.simulated.kernels.op_values import compute_now, define_results
from dpdoctor.backends.simulated.kernels.registry import DEVICE_KEY, as_kernel, find_op, library, register
from dpdoctor.backends.simulated.kernels.shapes import Layout, NoShapeRule, layout_of, result_layouts
from dpdoctor.backends.simulated.kernels.signature import Signature, map_tensors, signature_of, tensors_among
from dpdoctor.backends.simulated.kernels.storage import reshape_in_place
from dpdoctor.backends.simulated.kernels.work import launch
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.tensors import is_virtual, new_like, new_tensor
from dpdoctor.backends.simulated.values import lazy
from dpdoctor.backends.simulated.values.contents import View
from dpdoctor.hardware.kernels import names_last

# CUDA has a kernel of its own for each of these, where other backends get a slower recipe that holds more.
_FUSED_ON_CUDA = (
    "native_layer_norm", "native_group_norm", "silu_backward", "mish_backward", "addr",
    "all.dims", "any.dims", "_fused_rms_norm", "_chunk_cat", "_chunk_cat.out",
)  # fmt: skip
# Their result starts out as large as their input, and keeps that memory.
_SHRUNK_TO_FIT = {"binary_cross_entropy", "col2im", "im2col"}


def run_op(op: Any, *args: Any, **kwargs: Any) -> Any:
    signature = signature_of(op)
    values = signature.bind(args, kwargs)
    device = device_of(signature, values)
    mistakes.check(signature, values)
    if signature.data_dependent:
        return _run_on_cpu(signature, values, device)
    try:
        returned = _allocate_results(signature, values, device)
    except NoShapeRule as missing:
        machine.unmodelled(signature.name, tensors_among(values))
        return _run_on_cpu(signature, values, device, missing.complaint)

    new = [
        tensor
        for slot, value in zip(signature.returns, returned, strict=True)
        if slot is None
        for tensor in tensors_among(value)
    ]
    tensors = [t for slot in signature.tensor_slots for t in tensors_among(values[slot])]
    machine.kernels_loaded.add(signature.name)
    flops = cublas.multiply(signature, values, device)
    temporaries.take(signature, values, device)
    if flops:
        cublas.launch_product(signature, values, device, [*tensors, *new])
    else:
        dim = values[signature.parameters.index("dim")] if "dim" in signature.parameters else None
        along_last = dim is not None and bool(tensors) and names_last(dim, tensors[0].dim())
        launch(device, [*tensors, *new], signature.name, along_last)
    define_results(signature, values, new, device, flops)
    return _as_returned(returned)


def _as_returned(returned: list[Any]) -> Any:
    return returned[0] if len(returned) == 1 else tuple(returned) if returned else None


def _allocate_results(signature: Signature, values: list[Any], device: int) -> list[Any]:
    if None not in signature.returns and _outs_are_sized(signature, values):
        return [values[slot] for slot in signature.returns if slot is not None]
    return _place(signature, values, result_layouts(signature, values), device)


def _outs_are_sized(signature: Signature, values: list[Any]) -> bool:
    """Return whether the `out=` tensors have their size. Unstructured ops pass an empty tensor or a scalar."""
    outs = [tensor for slot in signature.outs for tensor in tensors_among(values[slot])]
    return all(out.numel() > 0 and (out.dim() > 0 or signature.structured) for out in outs)


def _allocate(layout: Any, device: int, shrunk_from: torch.Tensor | None) -> Any:
    if isinstance(layout, Layout) and shrunk_from is not None:
        return reshape_in_place(new_like(shrunk_from), layout.shape, layout.strides)
    if isinstance(layout, Layout):
        return new_tensor(device, layout.shape, layout.dtype, layout.strides)
    return [_allocate(item, device, shrunk_from) for item in layout] if isinstance(layout, list | tuple) else layout


def _place(signature: Signature, values: list[Any], layouts: Any, device: int) -> list[Any]:
    shrunk_from = values[0] if signature.name in _SHRUNK_TO_FIT else None
    returned = []
    each = [layouts] if len(signature.returns) == 1 else layouts or []
    for slot, layout in zip(signature.returns, each, strict=True):
        if slot is not None and isinstance(layout, Layout) and values[slot].shape != layout.shape:
            reshape_in_place(values[slot], layout.shape, layout.strides)
        returned.append(_allocate(layout, device, shrunk_from) if slot is None else values[slot])
    return returned


def _run_on_cpu(signature: Signature, values: list[Any], device: int, complaint: str | None = None) -> Any:
    """Run the op on the CPU, to learn shapes that depend on values, or to raise torch's own error for a mistake."""
    estimate = selection.estimate(signature, values, device)
    if estimate is not None:
        return estimate
    try:
        result, written, exact = compute_now(signature, values, device)
    except NotImplementedError as error:
        if "not implemented for '" in str(error):
            raise
        if complaint:
            raise RuntimeError(complaint) from None
        machine.refuse(f"the op {signature.op}", "it has neither a shape rule nor a CPU kernel")
    except (RuntimeError, IndexError) as error:
        indices = [t for t in tensors_among(values) if is_virtual(t) and not t.is_floating_point()]
        if complaint or all(View(tensor).exact for tensor in indices):
            raise
        machine.refuse(f"the op {signature.op}", f"it refused made-up values ({error}); try --values real")
    machine.clock.synchronise(device)
    # Only the mask decides how many are selected.
    is_known = exact or (signature.name == "masked_select" and View(values[1]).exact)
    if not is_known and signature.data_dependent:
        selection.note_guess(signature, values, is_branch=isinstance(result, bool))
    returned = _place(signature, values, map_tensors(result, _cuda_layout(signature)), device)
    new = [value for slot, value in zip(signature.returns, returned, strict=True) if slot is None]
    each = [result] if len(signature.returns) == 1 else result or []
    computed = [value for slot, value in zip(signature.returns, each, strict=True) if slot is None]
    targets = [*tensors_among(new), *(t for slot in signature.written for t in tensors_among(values[slot]))]
    for target, found in zip(targets, tensors_among([computed, written]), strict=True):
        if is_virtual(target):
            lazy.upload(target, found, exact)
    temporaries.take(signature, values, device)
    launch(device, targets)
    return _as_returned(returned)


def _cuda_layout(signature: Signature) -> Any:
    if signature.name == "nonzero":
        return lambda found: Layout(tuple(found.shape), (1, max(len(found), 1)), found.dtype)
    return lambda found: layout_of(found.contiguous())


def _refuse_kind(name: str, /, *args: Any, **kwargs: Any) -> None:
    machine.refuse(name, "virtual GPUs have no kernels for them")


def install() -> None:
    library("_").fallback(functools.partial(as_kernel, run_op), DEVICE_KEY)
    for kind, name in {"NestedTensor": "nested tensors", "Quantized": "quantized tensors"}.items():
        library("_").fallback(functools.partial(_refuse_kind, name), f"{kind}{DEVICE_KEY}")
    listed = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeExplicitAutograd")
    foreach = [name[6:] for name in listed if name.startswith("aten::_foreach_") and not name.endswith("out")]
    for name in (*_FUSED_ON_CUDA, *foreach):
        if not name.startswith("_foreach_copy"):
            register(name, functools.partial(run_op, find_op(name)), DEVICE_KEY)
