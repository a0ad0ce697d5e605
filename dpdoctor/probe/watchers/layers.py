"""Measures each layer's parameters, and the arithmetic that it does on its real inputs."""

from __future__ import annotations

import math
import threading
from typing import Any, Literal

import torch
from torch import nn

from dpdoctor.backends.tensors import size_of, tensors_in
from dpdoctor.probe.watchers.modules import Modules
from dpdoctor.record.trace import Layer

# Subclasses are reported as the torch layer that they extend, which is what the rules know.
_FAMILIES = (nn.Linear, nn.Embedding, nn.EmbeddingBag, nn.MultiheadAttention)


def list_layers(root: nn.Module, modules: Modules) -> list[Layer]:
    layers = []
    counted: set[int] = set()
    for path, module in root.named_modules():
        own = [p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
        if own:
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
            )
            layers.append(layer)
    return layers


class Census:
    """Adds up the work of one forward pass over all its replicas."""

    def __init__(self, layers: list[Layer], replicas: list[nn.Module]) -> None:
        by_path = {layer.path: layer for layer in layers}
        self._layers = {
            id(module): by_path[path]
            for replica in replicas
            for path, module in replica.named_modules()
            if path in by_path
        }
        self._lock = threading.Lock()
        self._met = 0
        for layer in layers:
            layer.calls, layer.flops, layer.order = 0, 0, None

    def count(self, module: nn.Module, args: Any, output: Any) -> None:
        layer = self._layers.get(id(module))
        result = next((tensor for _, tensor in tensors_in(output)), None)
        if layer is None or result is None:
            return
        source = next((tensor for _, tensor in tensors_in(args)), result)
        with self._lock:
            layer.calls += 1
            layer.flops += _flops(module, layer, source, result)
            layer.precision = _precision(module, result)
            if layer.order is None:
                layer.order, self._met = self._met, self._met + 1


def _flops(module: nn.Module, layer: Layer, source: torch.Tensor, result: torch.Tensor) -> int:
    if isinstance(module, nn.Linear):
        return 2 * result.numel() * module.in_features
    if isinstance(module, nn.modules.conv._ConvNd):
        positions = source if module.transposed else result
        return 2 * positions.numel() * math.prod(module.weight.shape[1:])
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return 2 * layer.parameters * (source.numel() // module.input_size)
    if isinstance(module, nn.MultiheadAttention):
        length = result.shape[1 if module.batch_first and result.dim() == 3 else 0]
        return result.numel() * (8 * module.embed_dim + 4 * length)  # type: ignore[no-any-return]
    return result.numel()


def _precision(module: nn.Module, result: torch.Tensor) -> Literal["float32", "tf32", "half"]:
    if result.element_size() < 4:
        return "half"
    return "tf32" if isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase) else "float32"
