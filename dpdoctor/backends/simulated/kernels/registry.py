"""Registers kernels with torch's dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from dpdoctor.hooks.patch import Function

DEVICE_KEY = "PrivateUse1"
AUTOGRAD_KEY = "AutogradPrivateUse1"


@functools.cache
def library(namespace: str) -> torch.library.Library:
    """Cached for good: a library's registrations end when it is collected."""
    return torch.library.Library(namespace, "IMPL")


def find_op(name: str, namespace: str = "aten") -> Any:
    """The overload called `name`, or None if this torch has none."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


def register(name: str, function: Callable[..., Any], *keys: str) -> None:
    if find_op(name) is not None:
        for key in keys:
            library("aten").impl(name, function, key)


def kernel(*names: str) -> Callable[[Function], Function]:
    def install(function: Function) -> Function:
        for name in names:
            register(name, function, DEVICE_KEY)
        return function

    return install


def composite(*names: str) -> Callable[[Function], Function]:
    """Replaces an op that torch builds from others. Inference mode skips the autograd key, hence both."""

    def install(function: Function) -> Function:
        for name in names:
            register(name, function, AUTOGRAD_KEY, DEVICE_KEY)
        return function

    return install
