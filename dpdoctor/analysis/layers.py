"""Sums over a wrapper's layers."""

from __future__ import annotations

from collections.abc import Iterable

from dpdoctor.record.trace import Layer


def weight_bytes(layers: Iterable[Layer]) -> int:
    return sum(layer.parameter_bytes for layer in layers)


def frozen_bytes(layers: Iterable[Layer]) -> int:
    return sum(layer.frozen_bytes for layer in layers)


def trainable_bytes(layers: Iterable[Layer]) -> int:
    return sum(layer.parameter_bytes - layer.frozen_bytes for layer in layers)
