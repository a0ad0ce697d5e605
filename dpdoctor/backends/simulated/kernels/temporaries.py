"""The memory that CUDA's kernels take while they run, beyond their results, as seen in allocator traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dpdoctor.backends.simulated.kernels.selection import count_true
from dpdoctor.backends.simulated.kernels.signature import Signature, tensors_among
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.reduction import staging_bytes
from dpdoctor.backends.simulated.tensors import layout_for
from dpdoctor.backends.simulated.values.lazy import HALVES
from dpdoctor.backends.tensors import size_of

Arguments = dict[str, Any]
Rule = Callable[[Arguments], Sequence[int]]

_INDEX_BYTES = 8
_NO_REDUCTION = 0
_MAX_INDICES_WITHOUT_SORTING = 3072
_ROWS_IN_A_PARTIAL_SUM = 10
_LONGEST_SORT_IN_PLACE = 4096


def _reduction(numbers_accumulated: int = 1, converts: bool = False) -> Rule:
    def rule(args: Arguments) -> Sequence[int]:
        tensor, dims = args["self"], args.get("dim")
        if tensor.numel() < 4096:
            return ()
        dims = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
        itemsize = tensor.element_size()
        accumulator = max(itemsize, 4 if tensor.is_floating_point() else 8) * numbers_accumulated
        reduced = {dim % tensor.dim() for dim in dims}
        staging = staging_bytes(tensor.shape, tensor.stride(), reduced, itemsize, accumulator, machine.model)
        return *(_converted_input(args) if converts else ()), *staging

    return rule


def _converted_input(args: Arguments) -> Sequence[int]:
    """Size the converted copy of an input. Only half precision is widened without one; a mask becomes int64."""
    tensor, result = args["self"], args.get("out")
    if result is None or result.dtype == tensor.dtype or (tensor.dtype in HALVES and result.dtype == torch.float32):
        return ()
    return [tensor.numel() * result.element_size()]


def _scan(args: Arguments) -> Sequence[int]:
    tensor = args["self"]
    result = args["out" if "out" in args else "self"]
    return (
        [tensor.numel() * result.element_size()] if tensor.dtype != result.dtype or not tensor.is_contiguous() else ()
    )


def _image_copies(image: str, *others: str) -> Rule:
    """Size the copies of images. These kernels read either layout, but need all their operands in the same one."""

    def rule(args: Arguments) -> Sequence[int]:
        layout, tensors = layout_for(args[image]), [args[name] for name in (image, *others)]
        return [size_of(tensor) for tensor in tensors if not tensor.is_contiguous(memory_format=layout)]

    return rule


def _contiguous_copies(*names: str) -> Rule:
    return lambda args: [size_of(args[name]) for name in names if not args[name].is_contiguous()]


def _softmax_backward(args: Arguments) -> Sequence[int]:
    return size_of(args["output"]), *_contiguous_copies("output")(args)


def _elementwise_loss(args: Arguments) -> Sequence[int]:
    return () if args["reduction"] == _NO_REDUCTION else [size_of(args["self"])]


def _embedding_backward(args: Arguments) -> Sequence[int]:
    copies = _contiguous_copies("grad_output")(args)
    if args["indices"].numel() <= _MAX_INDICES_WITHOUT_SORTING:
        return copies
    return *copies, *_sorted_sums(args["grad_output"], args)


def _sorted_sums(gradient: torch.Tensor, args: Arguments) -> Sequence[int]:
    indices = args["indices"].numel()
    partial_sums = indices // _ROWS_IN_A_PARTIAL_SUM + min(indices, args["num_weights"])
    row = gradient.shape[-1] * max(gradient.element_size(), 4)
    return *[indices * _INDEX_BYTES] * 3, partial_sums * row


def _ctc_backward(args: Arguments) -> Sequence[int]:
    """Size the temporaries of CTC's gradient. With many labels, the blank's gradient is summed apart."""
    (steps, batch, labels), lattice = args["log_probs"].shape, size_of(args["log_alpha"])
    is_large = 2 * steps + (24 * batch) // 10 + (2 * labels) // 10 > 450
    return [lattice, lattice // 2, lattice // 2] if is_large else [lattice]


def _batch_norm_backward(args: Arguments) -> Sequence[int]:
    """Size the copy that cuDNN needs. PyTorch's own kernel, which takes bfloat16, needs none."""
    return () if args["input"].dtype == torch.bfloat16 else _image_copies("input", "grad_out")(args)


def _unique(args: Arguments) -> Sequence[int]:
    return [size_of(args["self"])] * (4 if args.get("return_inverse") or args.get("return_counts") else 2)


def _suppression(args: Arguments) -> Sequence[int]:
    """Size the mask of non-maximum suppression, which has one bit for each pair of boxes."""
    boxes = len(args["dets"])
    return size_of(args["dets"]), boxes * _INDEX_BYTES, boxes * -(-boxes // 64) * 8


def _sort(args: Arguments) -> Sequence[int]:
    tensor = args["self"]
    length = tensor.shape[args["dim"]] if tensor.dim() else 1
    if length <= _LONGEST_SORT_IN_PLACE:
        return ()
    keys, indices = size_of(tensor), tensor.numel() * _INDEX_BYTES
    return (indices, keys + indices) if length == tensor.numel() else (indices, indices, keys, keys + indices)


def _index_put(args: Arguments) -> Sequence[int]:
    """Size the coordinates that a mask becomes, unless it only fills, and the sort that accumulating needs."""
    if not args["accumulate"] and args["values"].numel() == 1:
        return ()
    indices = list(tensors_among(args["indices"]))
    counts = [count_true(index) if index.dtype == torch.bool else index.numel() for index in indices]
    if not args["accumulate"]:
        pairs = zip(indices, counts, strict=True)
        return [count * index.dim() * _INDEX_BYTES for index, count in pairs if index.dtype == torch.bool]
    places = max(counts, default=0) * _INDEX_BYTES
    return *_contiguous_copies("values")(args), *[places] * 4, 2 * places


def _masked_select(args: Arguments) -> Sequence[int]:
    shape = torch.broadcast_shapes(args["self"].shape, args["mask"].shape)
    return [count_true(args["mask"]) * shape.numel() // max(args["mask"].numel(), 1) * len(shape) * _INDEX_BYTES]


def _median(args: Arguments) -> Sequence[int]:
    """Size the sort that a median with no dimension makes of the whole tensor."""
    keys, indices = size_of(args["self"]), args["self"].numel() * _INDEX_BYTES
    return () if "dim" in args else (keys, indices, indices, keys + indices)


def _multinomial(args: Arguments) -> Sequence[int]:
    return [size_of(args["self"])] * (3 if args["replacement"] and args["num_samples"] > 1 else 1)


def _real_fourier(args: Arguments) -> Sequence[int]:
    """Size the copy that is made for several axes, or for an inverse that would destroy its input."""
    return [size_of(args["self"])] if len(args["dim"]) > 1 or "last_dim_size" in args else ()


_RULES: dict[str, Rule] = {
    **dict.fromkeys(["sum", "mean", "nansum", "prod"], _reduction(converts=True)),
    **dict.fromkeys(["cumsum", "cumprod"], _scan),
    **dict.fromkeys(["_unique", "_unique2"], _unique),
    **dict.fromkeys(["max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"], _image_copies("self")),
    **dict.fromkeys(["max_pool2d_with_indices_backward", "avg_pool2d_backward"], _image_copies("self", "grad_output")),
    **dict.fromkeys(["upsample_nearest2d", "upsample_nearest3d"], _image_copies("self")),
    **dict.fromkeys(["upsample_nearest2d_backward", "upsample_bilinear2d_backward"], _image_copies("grad_output")),
    **dict.fromkeys(["im2col", "col2im", "topk", "adaptive_max_pool2d"], _contiguous_copies("self")),
    **dict.fromkeys(["linalg_vector_norm", "norm", "amax", "amin"], _reduction()),
    **dict.fromkeys(["var", "std", "var_mean", "std_mean", "argmax", "argmin", "max", "min"], _reduction(4)),
    **dict.fromkeys(["mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"], _elementwise_loss),
    "_softmax": _contiguous_copies("self"),
    "_log_softmax": _contiguous_copies("self"),
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _contiguous_copies("grad_output", "output"),
    "native_layer_norm": _contiguous_copies("input"),
    "native_layer_norm_backward": _contiguous_copies("grad_out", "input"),
    "nll_loss_forward": _contiguous_copies("self"),
    "nll_loss2d_forward": _contiguous_copies("self"),
    "embedding_dense_backward": _embedding_backward,
    "_embedding_bag_dense_backward": lambda args: _sorted_sums(args["grad"], args),
    "native_batch_norm_backward": _batch_norm_backward,
    "_fused_rms_norm_backward": _contiguous_copies("grad_out"),
    "_ctc_loss_backward": _ctc_backward,
    "_cdist_backward": lambda args: [size_of(args["cdist"]) * args["x1"].shape[-1]],
    "count_nonzero": lambda args: [args["self"].numel(), args["self"].numel() * _INDEX_BYTES],
    "multinomial": _multinomial,
    "masked_select": _masked_select,
    "masked_scatter_": lambda args: [args["self"].numel() * _INDEX_BYTES],
    "roll": lambda args: [size_of(args["self"])] * (len(args["shifts"]) > 1) + [*_contiguous_copies("self")(args)],
    "randperm": lambda args: [args["n"] * _INDEX_BYTES] * 5,
    **dict.fromkeys(["median", "nanmedian"], _median),
    **dict.fromkeys(["_fft_r2c", "_fft_c2r"], _real_fourier),
    "nms": _suppression,
    "_index_put_impl_": _index_put,
    "sort": _sort,
}


# cuSOLVER and other libraries' kernels size workspaces of their own.
_WITHOUT_A_MODEL = ("linalg_", "_linalg_", "cholesky", "_cholesky", "triangular_solve", "geqrf", "ormqr")
_MODELLED_LIBRARIES = ("aten", "torchvision")


def take(signature: Signature, values: list[Any], device: int) -> None:
    rule = _RULES.get(signature.name)
    if rule is not None and signature.op.namespace in _MODELLED_LIBRARIES:
        machine.use_briefly(device, *rule(signature.named(values)))
    elif signature.op.namespace not in _MODELLED_LIBRARIES or signature.name.startswith(_WITHOUT_A_MODEL):
        machine.unmodelled(signature.name, tensors_among(values))
