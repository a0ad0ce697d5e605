"""CPU implementations of the ops that only CUDA has, or whose results differ there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Tensor = torch.Tensor
aten = torch.ops.aten

_BAG_MAX = 2


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(inputs: Tensor, hiddens: Tensor, cell: Tensor, input_bias: Any, hidden_bias: Any) -> Any:
    admit, keep, new, emit = (_biased(inputs, input_bias) + _biased(hiddens, hidden_bias)).chunk(4, 1)
    admit, keep, new, emit = gates = admit.sigmoid(), keep.sigmoid(), new.tanh(), emit.sigmoid()
    cell = keep * cell + admit * new
    return emit * cell.tanh(), cell, torch.cat(gates, 1)


def _lstm_cell_backward(of_hidden: Any, of_cell: Any, before: Tensor, cell: Tensor, gates: Tensor, bias: bool) -> Any:
    admit, keep, new, emit = gates.chunk(4, 1)
    of_hidden, squashed = 0 if of_hidden is None else of_hidden, cell.tanh()
    of_cell = _biased(of_hidden * emit * (1 - squashed**2), of_cell)
    parts = [
        of_cell * new * admit * (1 - admit),
        of_cell * before * keep * (1 - keep),
        of_cell * admit * (1 - new**2),
        of_hidden * squashed * emit * (1 - emit),
    ]
    of_gates = torch.cat(parts, 1)
    return of_gates, of_cell * keep, of_gates.sum(0) if bias else None


def _gru_cell(inputs: Tensor, hiddens: Tensor, hidden: Tensor, input_bias: Any, hidden_bias: Any) -> Any:
    inward, around = _biased(inputs, input_bias).chunk(3, 1), _biased(hiddens, hidden_bias).chunk(3, 1)
    reset, keep = (inward[0] + around[0]).sigmoid(), (inward[1] + around[1]).sigmoid()
    new = (inward[2] + reset * around[2]).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, around[2]], 1)


def _gru_cell_backward(gradient: Tensor, kept: Tensor, bias: bool) -> Any:
    reset, keep, new, hidden, around = kept.chunk(5, 1)
    of_new = gradient * (1 - keep) * (1 - new**2)
    shared = [of_new * around * reset * (1 - reset), gradient * (hidden - new) * keep * (1 - keep)]
    sides = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return *sides, gradient * keep, *(side.sum(0) if bias else None for side in sides)


def _rms_norm(tensor: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Any:
    squares = tensor.square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (torch.finfo(tensor.dtype).eps if eps is None else eps)).rsqrt()
    return tensor * scale * (1 if weight is None else weight), scale


def _rms_norm_backward(gradient: Tensor, tensor: Tensor, shape: Any, scale: Tensor, weight: Any, wanted: Any) -> Any:
    normal, weighted = tensor * scale, gradient if weight is None else gradient * weight
    along = (weighted * normal).mean(list(range(-len(shape), 0)), keepdim=True)
    of_weight = (gradient * normal).sum_to_size(shape) if wanted[1] and weight is not None else None
    return (weighted - normal * along) * scale if wanted[0] else None, of_weight


def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Any:
    """Compute all four results, as CUDA does. The CPU leaves out those that it does not need itself."""
    _, mode, _, _, includes_end, padding = options
    result, _, _, largest = aten._embedding_bag(weight, indices, offsets, *options)
    bags = torch.bucketize(torch.arange(len(indices)), offsets[: len(offsets) - includes_end], right=True) - 1
    sizes = torch.bincount(bags[indices != padding], minlength=len(offsets))
    return result, bags, sizes, largest if mode == _BAG_MAX else sizes[:0]


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def _channel_rows(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(1)


def _batch_statistics(tensor: Tensor, eps: float) -> Any:
    variance, mean = torch.var_mean(_channel_rows(tensor), 1, correction=0)
    return mean, (variance + eps).rsqrt()


def _pooled_statistics(_: Tensor, means: Tensor, scales: Tensor, *rest: Any) -> Any:
    running_mean, running_variance, momentum, eps, counts = rest
    total = counts.sum()
    shares = counts.view(-1, 1) / total
    mean = (shares * means).sum(0)
    variance = (shares * (scales**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(tensor: Tensor, weight: Any, bias: Any, mean: Tensor, scale: Tensor, eps: float) -> Tensor:
    result = (tensor - _by_channel(mean, tensor)) * _by_channel(scale if weight is None else scale * weight, tensor)
    return result if bias is None else result + _by_channel(bias, tensor)


def _gradient_sums(gradient: Tensor, tensor: Tensor, mean: Tensor, scale: Tensor, *unused: Any) -> Any:
    plain = _channel_rows(gradient).sum(1)
    centred = _channel_rows(gradient * (tensor - _by_channel(mean, tensor))).sum(1)
    return plain, centred, centred * scale, plain


def _normalise_backward(gradient: Tensor, tensor: Tensor, mean: Tensor, scale: Tensor, *rest: Any) -> Tensor:
    weight, plain, centred, counts = rest
    slope = (tensor - _by_channel(mean, tensor)) * _by_channel(scale**2 * centred / counts.sum(), tensor)
    gain = scale if weight is None else scale * weight
    return (gradient - _by_channel(plain / counts.sum(), tensor) - slope) * _by_channel(gain, tensor)


# Each takes all of the op's arguments, in the schema's order.
REFERENCES: dict[str, Callable[..., Any]] = {
    "_softmax": lambda tensor, dim, *_: tensor.softmax(dim),
    "_log_softmax": lambda tensor, dim, *_: tensor.log_softmax(dim),
    "log_sigmoid_forward": lambda tensor, *_: (aten.log_sigmoid(tensor), tensor.new_empty(0)),
    "log_sigmoid_backward": lambda gradient, tensor, *_: gradient * (-tensor).sigmoid(),
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
    "batch_norm_stats": _batch_statistics,
    "batch_norm_gather_stats_with_counts": _pooled_statistics,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _gradient_sums,
    "batch_norm_backward_elemt": _normalise_backward,
}
