"""Memory that CUDA's kernels take while they run, beyond their results. Read off allocator traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dpdoctor.backends.simulated.kernels.signature import Signature, tensors_among
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.reduction import staging_bytes
from dpdoctor.backends.tensors import size_of

Arguments = dict[str, Any]
Rule = Callable[[Arguments], Sequence[int]]

_INDEX_BYTES = 8
_NO_REDUCTION = 0
_MOST_INDICES_WITHOUT_SORTING = 3072
_ROWS_IN_A_PARTIAL_SUM = 10
_LONGEST_SORT_IN_PLACE = 4096


def _reduction(numbers_accumulated: int = 1) -> Rule:
    def rule(args: Arguments) -> Sequence[int]:
        tensor, dims = args["self"], args.get("dim")
        if tensor.numel() < 4096:
            return ()
        dims = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
        itemsize = tensor.element_size()
        accumulator = max(itemsize, 4 if tensor.is_floating_point() else 8) * numbers_accumulated
        reduced = {dim % tensor.dim() for dim in dims}
        return staging_bytes(tensor.shape, tensor.stride(), reduced, itemsize, accumulator, machine.model)

    return rule


def _contiguous_copies(*names: str) -> Rule:
    return lambda args: [size_of(args[name]) for name in names if not args[name].is_contiguous()]


def _softmax_backward(args: Arguments) -> Sequence[int]:
    return size_of(args["output"]), *_contiguous_copies("output")(args)


def _elementwise_loss(args: Arguments) -> Sequence[int]:
    return () if args["reduction"] == _NO_REDUCTION else [size_of(args["self"])]


def _embedding_backward(args: Arguments) -> Sequence[int]:
    gradient, indices = args["grad_output"], args["indices"].numel()
    copies = _contiguous_copies("grad_output")(args)
    if indices <= _MOST_INDICES_WITHOUT_SORTING:
        return copies
    partial_sums = indices // _ROWS_IN_A_PARTIAL_SUM + min(indices, args["num_weights"])
    row = gradient.shape[-1] * max(gradient.element_size(), 4)
    return *copies, *[indices * _INDEX_BYTES] * 3, partial_sums * row


def _sort(args: Arguments) -> Sequence[int]:
    tensor = args["self"]
    length = tensor.shape[args["dim"]] if tensor.dim() else 1
    if length <= _LONGEST_SORT_IN_PLACE:
        return ()
    keys, indices = size_of(tensor), tensor.numel() * _INDEX_BYTES
    return (indices, keys + indices) if length == tensor.numel() else (indices, indices, keys, keys + indices)


def _index_put(args: Arguments) -> Sequence[int]:
    if not args["accumulate"]:
        return ()
    indices = max((index.numel() for index in tensors_among(args["indices"]) if index.dtype != torch.bool), default=0)
    return *[indices * _INDEX_BYTES] * 4, 2 * indices * _INDEX_BYTES


_RULES: dict[str, Rule] = {
    **dict.fromkeys(["sum", "mean", "nansum", "prod", "linalg_vector_norm", "norm", "amax", "amin"], _reduction()),
    **dict.fromkeys(["var", "std", "var_mean", "std_mean", "argmax", "argmin"], _reduction(4)),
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
    "_ctc_loss_backward": lambda args: [size_of(args["log_alpha"])],
    "_index_put_impl_": _index_put,
    "sort": _sort,
}


def take(signature: Signature, values: list[Any], device: int) -> None:
    rule = _RULES.get(signature.name)
    if rule is not None:
        machine.use_briefly(device, *rule(signature.named(values)))
