"""LSTM, GRU and plain RNN layers as cuDNN runs them: one flat weight buffer, a workspace and a reserve."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from dpdoctor.backends.simulated.cudnn import rnn as sizes
from dpdoctor.backends.simulated.kernels.registry import AUTOGRAD_KEY, DEVICE_KEY, built_in, register
from dpdoctor.backends.simulated.kernels.work import launch_as, precision_of
from dpdoctor.backends.simulated.machine import Storage, machine
from dpdoctor.backends.simulated.tensors import locate, new_like, new_tensor
from dpdoctor.backends.simulated.values import lazy, noise
from dpdoctor.backends.simulated.values.randomness import draw_seed
from dpdoctor.backends.simulated.values.reference import gradients_of
from dpdoctor.backends.tensors import size_of
from dpdoctor.hardware import kernels

Tensor = torch.Tensor

_MODES = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN_TANH", "rnn_relu": "RNN_RELU"}
_dropout_states: dict[int, Storage] = {}


@dataclass(frozen=True)
class _Layer:
    op: str
    shape: sizes.Recurrence
    batch_sizes: Tensor | None
    # has_biases, layers, dropout, train, bidirectional
    options: tuple[Any, ...]
    seed: int

    @property
    def states(self) -> int:
        return 2 if self.op == "lstm" else 1

    def on_cpu(self, source: Tensor, *rest: Tensor) -> Any:
        """Run the layer on the CPU. The arguments are the time-major input, then the states, then the weights."""
        states, weights = rest[: self.states], rest[self.states :]
        hidden, op = list(states) if self.op == "lstm" else states[0], getattr(torch.ops.aten, self.op)
        with torch.random.fork_rng(devices=[]), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            torch.default_generator.manual_seed(self.seed)
            if self.batch_sizes is None:
                return op.input(source, hidden, weights, *self.options, False)
            return op.data(source, self.batch_sizes, hidden, weights, *self.options)

    def launch(self, source: Tensor, weights: Sequence[Tensor], backward: bool) -> int:
        """Charge the kernels, and return the FLOPs of the forward pass."""
        shape, gates = self.shape, {"lstm": 4, "gru": 3}.get(self.op, 1)
        stacked, count = shape.layers * (1 + shape.bidirectional), sum(weight.numel() for weight in weights)
        sizes = shape.hidden_size, shape.steps, -(-shape.rows // shape.steps), stacked, count
        precision = precision_of(source.dtype, "rnn")
        launch_as(source.get_device(), [], kernels.recurrent, backward, gates, *sizes, precision)
        return 2 * shape.rows * count


def _in_one_buffer(weights: Sequence[Tensor]) -> bool:
    """Return whether the weights alone fill one buffer, in cuDNN's order. A replica's weights do not."""
    if weights[0].dtype == torch.bfloat16:
        return False
    storage, offset = locate(weights[0])[0], 0
    for weight in _cudnn_order(weights):
        if locate(weight) != (storage, offset):
            return False
        offset += size_of(weight)
    return True


def _cudnn_order(weights: Sequence[Tensor]) -> list[Tensor]:
    return sorted(weights, key=lambda weight: weight.dim() == 1)


def _views_of_one_buffer(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    ordered = _cudnn_order(weights)
    buffer = new_tensor(weights[0].get_device(), [sum(weight.numel() for weight in weights)], dtype)
    parts = buffer.split([weight.numel() for weight in ordered])
    views = {id(weight): part.view(weight.shape) for weight, part in zip(ordered, parts, strict=True)}
    return [views[id(weight)] for weight in weights]


def flatten_weights(weights: Sequence[Tensor], *unused: Any) -> None:
    """Implement `flatten_parameters()`. As in C++, the weights' version counters do not change."""
    with torch.autograd._unsafe_preserve_version_counter(tuple(w for w in weights if not w.is_inference())):  # type: ignore[attr-defined]
        for weight, view in zip(weights, _views_of_one_buffer(weights, weights[0].dtype), strict=True):
            weight.set_(view.copy_(weight))  # type: ignore[call-overload]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, source: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        device, shape, training = source.get_device(), layer.shape, layer.options[3]
        states, weights = rest[: layer.states], rest[layer.states :]
        if shape.dropout and device not in _dropout_states:
            _dropout_states[device] = machine.allocate(device, sizes.DROPOUT_STATE_BYTES, role="workspace")
        with machine.scratch(device, _copy_bytes(source)):
            width = states[0].shape[-1] * (2 if shape.bidirectional else 1)
            results = [new_tensor(device, (*source.shape[:-1], width), source.dtype), *map(new_like, states)]
            kept = [] if _in_one_buffer(weights) else [_bytes(device, sizes.weight_buffer_bytes(shape), None)]
            with machine.scratch(device, sizes.workspace_bytes(shape, training)):
                kept += [_bytes(device, sizes.reserve_bytes(shape), "activation")] if training else []
        ctx.layer, ctx.inputs = layer, len(rest) + 1
        ctx.save_for_backward(source, *rest, results[0], *kept)
        lazy.define(
            layer.op,
            results,
            layer.on_cpu,
            [source, *rest],
            flops=layer.launch(source, weights, backward=False),
            stand_in=lambda _, result, mark: noise.shaped(result.dtype, mark, lambda x: (0.3 * x).tanh()),
        )
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        layer, inputs = ctx.layer, ctx.saved_tensors[: ctx.inputs]
        if not layer.options[3]:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        source, states, weights = inputs[0], inputs[1 : 1 + layer.states], inputs[1 + layer.states :]
        device, workspace = source.get_device(), sizes.backward_workspace_bytes(layer.shape)
        with machine.scratch(device, _copy_bytes(source), _copy_bytes(incoming[0])):
            found = [new_like(tensor) for tensor in (source, *states)]
            machine.use_briefly(device, workspace)
        with machine.scratch(device, _copy_bytes(source)):
            learning = any(ctx.needs_input_grad[2 + layer.states :])
            found += _views_of_one_buffer(weights, source.dtype) if learning else []
            machine.use_briefly(device, workspace if learning else 0)
        layer.launch(source, weights, backward=True)

        def real(*tensors: Tensor) -> Sequence[Tensor]:
            return gradients_of(layer.on_cpu, tensors[len(incoming) :], tensors[: len(incoming)])[: len(found)]

        lazy.define_gradients(found, real, [*incoming, *inputs])
        return None, *found, *[None] * (len(inputs) - len(found))


def _copy_bytes(tensor: Tensor) -> int:
    return 0 if tensor.is_contiguous() else size_of(tensor)


def _bytes(device: int, size: int, role: str | None) -> Tensor:
    return new_tensor(device, [size], torch.uint8, role=role)


class _HalfWeights(torch.autograd.Function):
    """Converts the weights straight into one buffer, as autocast does for cuDNN."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = weights[0].dtype
        views = _views_of_one_buffer(weights, torch.float16)
        return tuple(view.copy_(weight).detach() for view, weight in zip(views, weights, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.to(ctx.dtype) for gradient in gradients)


def _run(op: str, source: Tensor, batch_sizes: Tensor | None, hidden: Any, weights: Any, options: Any) -> Any:
    states = list(hidden) if op == "lstm" else [hidden]
    for name, others in (("hidden", states), ("parameter", weights)):
        for other in others:
            if other.get_device() != source.get_device():
                raise RuntimeError(
                    f"Input and {name} tensors are not at the same device, found input tensor at "
                    f"{source.device} and {name} tensor at {other.device}"
                )
    if torch.is_autocast_enabled("cuda") and source.dtype != torch.float64:
        # Always float16, even when bfloat16 was asked for.
        weights = _HalfWeights.apply(*weights)  # type: ignore[no-untyped-call]
        source, *states = (tensor.half() for tensor in (source, *states))
    _, layers, dropout, training, bidirectional = options
    hidden_size, outputs = states[-1].shape[-1], states[0].shape[-1]
    shape = sizes.Recurrence(
        mode=_MODES[op],
        input_size=source.shape[-1],
        hidden_size=hidden_size,
        proj_size=outputs if outputs != hidden_size else 0,
        layers=layers,
        bidirectional=bidirectional,
        steps=len(source if batch_sizes is None else batch_sizes),
        batch=states[0].shape[1],
        rows=source.numel() // source.shape[-1],
        packed=batch_sizes is not None,
        itemsize=source.element_size(),
        dropout=bool(dropout and training),
        bfloat16=source.dtype == torch.bfloat16,
    )
    layer = _Layer(op, shape, batch_sizes, tuple(options), draw_seed(source.get_device()) if shape.dropout else 0)
    with torch._C._DisableAutocast():
        return _Recurrence.apply(layer, source, *states, *weights)  # type: ignore[no-untyped-call]


def _padded(op: str, source: Tensor, hidden: Any, weights: Any, *options: Any) -> tuple[Tensor, ...]:
    if not torch.backends.cudnn.enabled:
        return built_in(f"{op}.input")(source, hidden, weights, *options)  # type: ignore[no-any-return]
    *shared, batch_first = options
    output, *states = _run(op, source.transpose(0, 1) if batch_first else source, None, hidden, weights, shared)
    return output.transpose(0, 1) if batch_first else output, *states


def _packed(op: str, source: Tensor, batch_sizes: Tensor, hidden: Any, weights: Any, *options: Any) -> Any:
    if not torch.backends.cudnn.enabled:
        return built_in(f"{op}.data")(source, batch_sizes, hidden, weights, *options)
    return _run(op, source, batch_sizes, hidden, weights, options)


for _op in _MODES:
    register(f"{_op}.input", functools.partial(_padded, _op), AUTOGRAD_KEY, DEVICE_KEY)
    register(f"{_op}.data", functools.partial(_packed, _op), AUTOGRAD_KEY, DEVICE_KEY)
