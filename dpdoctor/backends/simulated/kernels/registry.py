"""Registers kernels with torch's dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from dpdoctor.backends.simulated.machine import machine
from dpdoctor.compat.patch import Function
from dpdoctor.errors import print_if_debugging

DEVICE_KEY = "PrivateUse1"
AUTOGRAD_KEY = "AutogradPrivateUse1"


@functools.cache
def library(namespace: str) -> torch.library.Library:
    """Return the library for a namespace. It is cached, since its registrations end when it is collected."""
    return torch.library.Library(namespace, "IMPL")


@functools.cache
def find_op(name: str, namespace: str = "aten") -> Any:
    """Return the overload called `name`, as in "add.Tensor"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def built_in(name: str) -> Callable[..., Any]:
    """Return torch's C++ composite kernel for an op. `decompose` would prefer a Python decomposition."""
    return functools.partial(find_op(name)._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def register(name: str, function: Callable[..., Any], *keys: str) -> None:
    for key in keys:
        library("aten").impl(name, functools.partial(as_kernel, function), key)


def as_kernel(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a kernel with `__torch_function__` off, as C++ does. Report a bug in it as the simulator's own."""
    try:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)
    except (ArithmeticError, AssertionError, AttributeError, KeyError, NameError, StopIteration) as error:
        print_if_debugging(error)
        machine.refuse("this call", f"its model failed with {error!r}")


def kernel(*names: str) -> Callable[[Function], Function]:
    def install(function: Function) -> Function:
        for name in names:
            register(name, function, DEVICE_KEY)
        return function

    return install


def composite(*names: str) -> Callable[[Function], Function]:
    """Register a kernel in the place of a composite one. Inference mode skips the autograd key, so it gets both."""

    def install(function: Function) -> Function:
        for name in names:
            register(name, function, AUTOGRAD_KEY, DEVICE_KEY)
        return function

    return install
