"""Measures each layer's parameters, and the arithmetic that it does on its real inputs."""

from __future__ import annotations

import math
import threading
import weakref
from collections import Counter, defaultdict
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.rnn import PackedSequence

from dpdoctor.backends.tensors import size_of, tensors_in
from dpdoctor.record.trace import Layer
from dpdoctor.tracker.stack.repeats import Iterations, current_iterations, loop_that_advanced
from dpdoctor.tracker.watchers.modules import Modules

# Subclasses are reported as the torch layer that they extend, which is what the rules know.
_FAMILIES = (nn.Linear, nn.Embedding, nn.EmbeddingBag, nn.MultiheadAttention)
_MAX_CONVOLUTIONS_IN_A_LAYER = 16
# The calls of a layer at which its loop is looked for. Fewer are not time steps.
_LOOPED_CALLS = range(7, 16)


def list_layers(root: nn.Module, modules: Modules) -> list[Layer]:
    layers = []
    owners = Counter(id(parameter) for module in root.modules() for parameter in module.parameters(recurse=False))
    counted: set[int] = set()
    for path, module in root.named_modules():
        own = [p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
        buffers = [b for b in module.buffers(recurse=False) if not nn.parameter.is_lazy(b)]
        # Under a parametrization, such as weight norm, a layer's weight belongs to a module inside it.
        if own or buffers or isinstance(module, nn.Linear | _ConvNd):
            # Tied weights are sent once.
            fresh = [parameter for parameter in own if id(parameter) not in counted]
            counted.update(map(id, own))
            family = next((kind for kind in _FAMILIES if isinstance(module, kind)), type(module))
            layer = Layer(
                path,
                family.__name__,
                modules.site_of(module),
                parameters=sum(parameter.numel() for parameter in fresh),
                parameter_bytes=sum(map(size_of, fresh)),
                frozen_bytes=sum(size_of(parameter) for parameter in fresh if not parameter.requires_grad),
                tensors=len(own) + len(buffers),
                buffer_bytes=sum(map(size_of, buffers)),
                weight_shape=tuple(max(own, key=torch.Tensor.numel).shape) if own else (),
                tied=any(owners[id(parameter)] > 1 for parameter in own),
            )
            layers.append(layer)
    return layers


class FlopCounter:
    """Adds up each layer's FLOPs and tensor sizes over all the replicas of one forward pass."""

    def __init__(self, layers: list[Layer], replicas: list[nn.Module]) -> None:
        self._layers = {layer.path: layer for layer in layers}
        self._paths = {id(module): path for replica in replicas for path, module in replica.named_modules()}
        self._inside: dict[str, list[Layer]] = defaultdict(list)
        for layer in layers:
            steps = layer.path.split(".")
            for depth in range(1, len(steps) + 1):
                self._inside[".".join(steps[:depth])].append(layer)
        self._lock = threading.Lock()
        self._met = 0
        self._cells: Counter[int] = Counter()
        self._calls: Counter[int] = Counter()
        self._iterations: dict[int, Iterations] = {}
        # For each thread, the layer that ran last and what it returned.
        self._latest: dict[int, tuple[Layer, weakref.ref[torch.Tensor]]] = {}

    def count(self, module: nn.Module, args: Any, output: Any) -> None:
        path = self._paths.get(id(module))
        if path is None:
            return
        with self._lock:
            for inner in self._inside.pop(path, ()):
                inner.called_within.append(path)
            if not path and (latest := self._latest.pop(threading.get_ident(), None)):
                latest[0].gives_result = output is not None and latest[1]() is output
            result = next((tensor for _, tensor in tensors_in(output)), None)
            if path in self._layers and result is not None and not result.is_nested:
                self._add(self._layers[path], module, args, result)

    def _add(self, layer: Layer, module: nn.Module, args: Any, result: torch.Tensor) -> None:
        source = next((tensor for _, tensor in tensors_in(args)), None)
        layer.calls += 1
        layer.flops += _flops(module, layer, result if source is None else source, result)
        layer.precision = _precision(module, result)
        layer.input_bytes += 0 if source is None else size_of(source)
        layer.output_bytes += size_of(result)
        if isinstance(module, nn.RNNBase):
            # Replicas run side by side, so the longest counts.
            self._cells[id(module)] += _cells(module, args, result)
            layer.cells = max(layer.cells, self._cells[id(module)])
        if isinstance(module, _ConvNd) and len(layer.convolutions) < _MAX_CONVOLUTIONS_IN_A_LAYER:
            shape = _convolution(module, result)
            if shape not in layer.convolutions:
                layer.convolutions.append(shape)
        self._note_loop(layer, id(module))
        if layer.order is None:
            layer.order, self._met = self._met, self._met + 1
        self._latest[threading.get_ident()] = layer, weakref.ref(result)

    def _note_loop(self, layer: Layer, replica: int) -> None:
        self._calls[replica] += 1
        if layer.loop is None and self._calls[replica] in _LOOPED_CALLS:
            before, self._iterations[replica] = self._iterations.get(replica, {}), current_iterations()
            layer.loop = loop_that_advanced(before, self._iterations[replica])
        if layer.loop:
            layer.looped_calls = max(layer.looped_calls, self._calls[replica])


def _flops(module: nn.Module, layer: Layer, source: torch.Tensor, result: torch.Tensor) -> int:
    if isinstance(module, nn.Linear):
        return 2 * result.numel() * module.in_features
    if isinstance(module, _ConvNd):
        # Not from `weight`: under a parametrization, reading it computes it.
        positions, channels = (source, module.out_channels) if module.transposed else (result, module.in_channels)
        return 2 * positions.numel() * channels // module.groups * math.prod(module.kernel_size)
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return 2 * (layer.parameters + layer.buffer_bytes // 4) * (source.numel() // module.input_size)
    if isinstance(module, nn.MultiheadAttention):
        length = result.shape[1 if module.batch_first and result.dim() == 3 else 0]
        return int(result.numel() * (8 * module.embed_dim + 4 * length))
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
        return result.numel()
    return _flops_by_shape(layer.weight_shape, source.shape, result.shape)


def _flops_by_shape(weight: tuple[int, ...], source: torch.Size, result: torch.Size) -> int:
    """Estimate a custom layer's FLOPs. A weight that joins input and output widths means a matmul or a convolution."""
    if len(weight) == 2 and sorted(weight) == sorted((*source[-1:], *result[-1:])):
        return 2 * result.numel() * source[-1]
    if len(weight) == len(result) > 2 and weight[0] == result[1]:
        return 2 * result.numel() * math.prod(weight[1:])
    return result.numel()


def _cells(module: nn.RNNBase, args: Any, result: torch.Tensor) -> int:
    if args and isinstance(args[0], PackedSequence):
        steps = len(args[0].batch_sizes)
    else:
        steps = result.shape[1 if module.batch_first and result.dim() == 3 else 0]
    return steps * module.num_layers * (2 if module.bidirectional else 1)


def _convolution(module: _ConvNd, result: torch.Tensor) -> str:
    """Return the convolution's shape as text, without the batch: each replica's thread sees only its own."""
    sizes = tuple(result.shape[-len(module.kernel_size) - 1 :])
    options = module.kernel_size, module.stride, module.dilation, module.groups, module.transposed
    return f"{module.in_channels} {sizes} {options}"


def _precision(module: nn.Module, result: torch.Tensor) -> Literal["float32", "tf32", "half"]:
    if result.element_size() < 4:
        return "half"
    if isinstance(module, _ConvNd | nn.RNNBase):
        return "tf32"
    # Newer torch has the first switch, and may refuse to read the second.
    matmul = torch.backends.cuda.matmul
    setting = getattr(matmul, "fp32_precision", None)
    return "tf32" if (matmul.allow_tf32 if setting is None else setting == "tf32") else "float32"
