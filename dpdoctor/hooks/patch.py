"""Replaces functions of other libraries with ones that still look like the originals."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_INHERITED = object()
_journals: list[list[tuple[object, str, object]]] = []


@contextlib.contextmanager
def undone_afterwards() -> Iterator[None]:
    """Puts back whatever is wrapped or replaced inside the block."""
    _journals.append([])
    try:
        yield
    finally:
        for owner, name, previous in reversed(_journals.pop()):
            if previous is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)


def replace(owner: object, name: str, value: object) -> None:
    if _journals:
        _journals[-1].append((owner, name, vars(owner).get(name, _INHERITED)))
    setattr(owner, name, value)


def wrap(owner: object, name: str, *also_bound_in: object) -> Callable[[Function], Function]:
    """Make `owner.name(...)` call the decorated function, with the original as its first argument.

    `also_bound_in` are modules that imported the original by name.
    """

    def install(around: Function) -> Function:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        if inspect.isbuiltin(original) and inspect.ismodule(owner):
            # Pickle finds a function by these two names, and a builtin's own lead elsewhere.
            replacement.__module__, replacement.__qualname__ = owner.__name__, name
        is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        replace(owner, name, staticmethod(replacement) if is_static else replacement)
        for module in also_bound_in:
            if getattr(module, name, None) is original:
                replace(module, name, replacement)
        return around

    return install
