"""Sparse tensors: torch's own wrappers around indices and values that live on a virtual GPU.

The ops that meet a whole embedding table are written here in dense ops. The rest are computed on the CPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from dpdoctor.backends.simulated.kernels.devices import device_of
from dpdoctor.backends.simulated.kernels.registry import find_op, register
from dpdoctor.backends.simulated.kernels.signature import Signature, map_tensors, signature_of, tensors_among
from dpdoctor.backends.simulated.kernels.work import launch, launch_flops
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.tensors import CPU, is_virtual, new_like, new_tensor
from dpdoctor.backends.simulated.values import lazy
from dpdoctor.backends.tensors import size_of

Tensor = torch.Tensor

# Their CPU kernels only rearrange the wrapper, or work through ordinary ops on its parts.
_STRUCTURAL = """
    _coalesced_ _dimI _dimV _indices _nnz _sparse_broadcast_to _sparse_compressed_tensor_with_dims
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _values ccol_indices clone col_indices copy_
    copy_sparse_to_sparse_ crow_indices dense_dim empty empty_like indices is_coalesced permute resize_
    resize_as_sparse_ row_indices sparse_dim sparse_resize_ sparse_resize_and_clear_ unsqueeze values zero_
""".split()
_FROM_DENSE = "_to_sparse _to_sparse.sparse_dim _to_sparse_bsc _to_sparse_bsr _to_sparse_csc _to_sparse_csr".split()
_INDEX_BYTES = 8


def _parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def _assembler(like: Tensor, coalesced: bool | None = None) -> Callable[..., Tensor]:
    """Return a function that builds a tensor with the layout of `like` from parts. It does not keep `like` alive."""
    if like.layout == torch.strided:
        return lambda values: values
    options: dict[str, Any] = {"size": like.shape, "check_invariants": False}
    if like.is_sparse:
        options["is_coalesced"] = like.is_coalesced() if coalesced is None else coalesced
        return lambda *parts: torch.sparse_coo_tensor(*parts, device=parts[0].device, **options)
    options["layout"] = like.layout
    return lambda *parts: torch.sparse_compressed_tensor(*parts, device=parts[0].device, **options)


def _on_host(signature: Signature, values: list[Any], device: int) -> Any:
    exact = True

    def download(tensor: Tensor) -> Tensor:
        nonlocal exact
        if not is_virtual(tensor):
            return tensor
        read = [lazy.read(part) for part in _parts(tensor)]
        exact = exact and all(known for _, known in read)
        return _assembler(tensor)(*(part.clone() for part, _ in read))

    def upload(found: Tensor) -> Tensor:
        parts = [new_like(part, device) for part in _parts(found)]
        for part, source in zip(parts, _parts(found), strict=True):
            lazy.upload(part, source, exact)
        launch(device, parts)
        return _assembler(found)(*parts)

    copies: list[Any] = [CPU if isinstance(value, torch.device) else map_tensors(value, download) for value in values]
    try:
        with lazy.on_cpu():
            result = signature.call(copies)
    except NotImplementedError:
        machine.refuse(f"the sparse op {signature.op}", "it has no CPU kernel")
    machine.unmodelled(signature.name, [part for tensor in tensors_among(result) for part in _parts(tensor)])
    for slot in signature.written:
        if values[slot].layout == torch.strided:
            values[slot].resize_(copies[slot].shape)
        else:
            values[slot].resize_as_sparse_(copies[slot])
        values[slot].copy_(upload(copies[slot]))
    return values[signature.written[0]] if signature.written else map_tensors(result, upload)


def _add(first: Tensor, second: Tensor, alpha: Any, out: Tensor | None = None) -> Any:
    if not second.is_sparse or first.shape != second.shape:
        return NotImplemented
    indices, values = _parts(second)
    if first.layout == torch.strided:
        target = first.clone() if out is None else out if out is first else out.resize_(first.shape).copy_(first)
        if second._nnz():
            _scatter_into(target, indices, values, alpha)
        return target
    if not first.is_sparse or first.sparse_dim() != second.sparse_dim():
        return NotImplemented
    # CUDA only joins the two lists of entries.
    joined = torch.cat([first._indices(), indices], 1), torch.cat([first._values(), values * alpha])
    total = _assembler(first, coalesced=False)(*joined)
    return total if out is None else out.copy_(total)


def _scatter_into(target: Tensor, indices: Tensor, values: Tensor, alpha: Any) -> None:
    def compute(before: Tensor, places: Tensor, amounts: Tensor) -> list[Tensor]:
        return [before.index_put(tuple(places), (amounts * alpha).to(before.dtype), accumulate=True)]

    launch(target.get_device(), [indices, values, values])
    lazy.define("index_put", [target], compute, [target, indices, values])


def _coalesce(tensor: Tensor) -> Tensor:
    (indices, values), device = _parts(tensor), tensor.get_device()
    known, exact = lazy.read(indices)
    with lazy.on_cpu():
        distinct = torch.sparse_coo_tensor(known, torch.ones(known.shape[1]), tensor.shape[: len(known)]).coalesce()
    if not exact:
        machine.guess("shape", "coalesce")
    with machine.scratch(device, *[indices.shape[1] * _INDEX_BYTES] * 3):
        # Sized before the duplicates are counted.
        merged = new_like(values)[: distinct._nnz()]
        places = new_tensor(device, distinct._indices().shape, torch.int64)
    lazy.upload(places, distinct._indices(), exact)
    assemble = _assembler(tensor)
    lazy.define("index_add", [merged], lambda *parts: [assemble(*parts).coalesce()._values()], [indices, values])
    launch(device, [values, merged])
    return _assembler(tensor, coalesced=True)(places, merged)


def _mask(dense: Tensor, mask: Tensor) -> Any:
    if dense.layout != torch.strided or not mask.is_sparse:
        return NotImplemented
    return _assembler(mask)(mask._indices().clone(), dense[tuple(mask._indices())])


def _multiply(matrix: Tensor, dense: Tensor) -> Any:
    if dense.layout != torch.strided or matrix.shape[1:] != dense.shape[:1]:
        return NotImplemented
    device, assemble, parts = dense.get_device(), _assembler(matrix), _parts(matrix)
    result, flops = new_tensor(device, (len(matrix), dense.shape[1]), dense.dtype), 2 * matrix._nnz() * dense.shape[1]
    # cuSPARSE writes by columns, and wants the matrix coalesced.
    machine.use_briefly(device, size_of(result), *(map(size_of, parts) if matrix.is_sparse else ()))
    launch_flops(device, [*parts, dense, result], flops, "float32")
    lazy.define("spmm", [result], lambda right, *left: [assemble(*left) @ right], [dense, *parts], flops=flops)
    return result


def _product(matrix: Tensor, dense: Tensor) -> Any:
    """Multiply as torch does, with an `addmm` onto zeros."""
    with machine.scratch(dense.get_device(), len(matrix) * dense.shape[-1] * dense.element_size()):
        return _multiply(matrix, dense)


def _multiply_add(start: Tensor, matrix: Tensor, dense: Tensor, beta: Any, alpha: Any) -> Any:
    product = _multiply(matrix, dense) if start.layout == torch.strided else NotImplemented
    if product is NotImplemented:
        return product
    return product.mul_(alpha).add_(start, alpha=beta) if beta else product.mul_(alpha)


# Each may answer NotImplemented.
_IN_DENSE_OPS: dict[str, Callable[..., Any]] = {
    "add.Tensor": _add,
    "add.out": _add,
    "add_.Tensor": lambda first, second, alpha: _add(first, second, alpha, first),
    "_coalesce": _coalesce,
    "sparse_mask": _mask,
    "mm": _product,
    "addmm": _multiply_add,
}


def _run(name: str, host_keys: Any, *args: Any, **kwargs: Any) -> Any:
    signature = signature_of(find_op(name))
    values = signature.bind(args, kwargs)
    if signature.name in _STRUCTURAL:
        places = [value.device if isinstance(value, Tensor) else value for value in values]
        device = next(p.index for p in places if isinstance(p, torch.device) and p.type == "cuda")
        with torch.cuda.device(machine.resolve_device(device)):
            return signature.op.redispatch(host_keys, *args, **kwargs)
    device = device_of(signature, values)
    with torch.cuda.device(device):
        result = _IN_DENSE_OPS[name](*values) if name in _IN_DENSE_OPS else NotImplemented
        return _on_host(signature, values, device) if result is NotImplemented else result


def _from_dense(name: str, *args: Any, **kwargs: Any) -> Any:
    signature = signature_of(find_op(name))
    with torch.cuda.device(args[0].get_device()):
        return _on_host(signature, signature.bind(args, kwargs), args[0].get_device())


def install() -> None:
    for layout in ("Sparse", "SparseCsr"):
        host_keys = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(f"{layout}CPU"))
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key(f"{layout}CPU"):
            namespace, _, name = qualified.partition("::")
            if namespace == "aten":
                register(name, functools.partial(_run, name, host_keys), f"{layout}PrivateUse1")
    for name in _FROM_DENSE:
        register(name, functools.partial(_from_dense, name), "PrivateUse1")
