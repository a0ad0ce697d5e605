"""Convolutions, with cuDNN's layout copies and workspaces, in the order that CUDA takes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from dpdoctor.backends.simulated.cudnn.convolution import Convolution, Direction, reaches_cudnn, workspace_bytes
from dpdoctor.backends.simulated.cudnn.trials import trial_bytes
from dpdoctor.backends.simulated.kernels import folding
from dpdoctor.backends.simulated.kernels.devices import common_device
from dpdoctor.backends.simulated.kernels.registry import kernel
from dpdoctor.backends.simulated.kernels.work import launch, launch_as, operand, plan, precision_of
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.tensors import layout_for, new_tensor, strides_for
from dpdoctor.backends.simulated.values import lazy, noise
from dpdoctor.backends.tensors import size_of
from dpdoctor.hardware import kernels

Sizes = Sequence[int]
aten = torch.ops.aten


def _layout(*tensors: torch.Tensor) -> torch.memory_format:
    """Return the memory format of the result: channels last if either operand is."""
    if tensors[0].dtype == torch.float64 or not torch.backends.cudnn.enabled:
        return torch.contiguous_format
    return max(map(layout_for, tensors), key=lambda layout: layout != torch.contiguous_format)


def _copy_bytes(tensor: torch.Tensor, layout: torch.memory_format) -> int:
    return 0 if tensor.is_contiguous(memory_format=layout) else size_of(tensor)


def _output_shape(
    source: Sizes,
    weight: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> tuple[int, ...]:
    reach = [step * (size - 1) + 1 for step, size in zip(dilation, weight[2:], strict=True)]
    axes = list(zip(source[2:], reach, stride, padding, extra, strict=True))
    if transposed:
        return source[0], weight[1] * groups, *((n - 1) * s - 2 * p + k + e for n, k, s, p, e in axes)
    return source[0], weight[0], *((n + 2 * p - k) // s + 1 for n, k, s, p, _ in axes)


class _Call:
    def __init__(self, source: torch.Tensor, weight: torch.Tensor, options: Sequence[Any]) -> None:
        stride, padding, dilation, transposed, _, groups = options
        self.source, self.weight, self.device = source, weight, source.get_device()
        self.layout = _layout(source, weight)
        self.output_shape = _output_shape(source.shape, weight.shape, *options)
        self.flops = 2 * math.prod(source.shape if transposed else self.output_shape) * math.prod(weight.shape[1:])
        self._problem = Convolution(
            tuple(source.shape), tuple(weight.shape), self.output_shape, tuple(stride), tuple(padding),
            tuple(dilation), groups, transposed, source.element_size(), self.layout != torch.contiguous_format,
        )  # fmt: skip

    def run(self, direction: Direction, shape: Sizes) -> torch.Tensor:
        result = new_tensor(self.device, shape, self.source.dtype, strides_for(tuple(shape), self.layout))
        with machine.scratch(self.device, 0 if direction == "weight" else _copy_bytes(self.weight, self.layout)):
            if torch.backends.cudnn.enabled:
                if reaches_cudnn(self._problem):
                    plan(self.device, self._problem)
                self._take_workspace(direction)
        problem, precision = self._problem, precision_of(result.dtype, "conv")
        launch_as(
            self.device, [self.source, self.weight, result], kernels.convolution, direction,
            (problem.input, problem.weight, problem.output), problem.stride, problem.dilation, problem.groups,
            problem.transposed, operand(self.weight), problem.channels_last, precision,
        )  # fmt: skip
        return result

    def _take_workspace(self, direction: Direction) -> None:
        if torch.backends.cudnn.benchmark:
            self._note_trials(direction)
        if direction == "forward":
            folding.note_convolution(self._problem)
        size = workspace_bytes(self._problem, direction, machine.model.capability)
        # Short of memory, cuDNN falls back on a plan that needs less.
        earlier = machine.out_of_memory
        try:
            machine.use_briefly(self.device, folding.note_workspace(self._problem, direction, size))
        except torch.OutOfMemoryError:
            machine.out_of_memory = earlier

    def _note_trials(self, direction: Direction) -> None:
        held = machine.allocators[self.device].allocated.current
        least, most = trial_bytes(self._problem, direction, max(0, machine.capacity(self.device) - held))
        bottom, top = machine.benchmark_peaks.get(self.device, (0, 0))
        machine.benchmark_peaks[self.device] = max(bottom, held + least), max(top, held + most)


@kernel("convolution_overrideable")
def forward(source: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> torch.Tensor:
    _check_operands(source, weight, bias)
    call = _Call(source, weight, options)
    with machine.scratch(call.device, _copy_bytes(source, call.layout)):
        result = call.run("forward", call.output_shape)
    if bias is not None:
        # cuDNN's convolution leaves the bias to another kernel.
        launch(call.device, [result, bias], "add_")
    fan_in = math.prod(weight.shape[1:])
    lazy.define(
        "convolution",
        [result],
        lambda *operands: [aten.convolution(*operands, *options)],
        [source, weight, bias],
        flops=call.flops,
        stand_in=lambda views, _, mark: noise.layer_output(result.dtype, mark, views[1], views[2], fan_in),
    )
    return result


def _check_operands(source: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    if source.dtype != weight.dtype or source.is_cpu != weight.is_cpu:
        raise RuntimeError(f"Input type ({source.type()}) and weight type ({weight.type()}) should be the same")
    common_device("_cudnn_convolution", [("input", source), ("weight", weight), ("bias", bias)])


@kernel("convolution_backward_overrideable")
def backward(gradient: torch.Tensor, source: torch.Tensor, weight: torch.Tensor, *rest: Any) -> tuple[Any, ...]:
    *options, wanted = rest
    call = _Call(source, weight, options)
    with machine.scratch(call.device, _copy_bytes(gradient, call.layout), _copy_bytes(source, call.layout)):
        of_source = call.run("input", source.shape) if wanted[0] else None
        of_weight = call.run("weight", weight.shape) if wanted[1] else None

    def compute(*operands: torch.Tensor) -> list[torch.Tensor]:
        found = aten.convolution_backward(*operands, None, *options, [wanted[0], wanted[1], False])
        return [tensor for tensor, needed in zip(found[:2], wanted, strict=False) if needed]

    lazy.define_gradients([of_source, of_weight], compute, [gradient, source, weight])
    return of_source, of_weight, gradient.sum([0, *range(2, gradient.dim())]) if wanted[2] else None
