"""Replaces functions of other libraries with ones that still look like the originals."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

Undo = Callable[[], None]

# The names, by their owner's id, that `manifest.check` found missing and has accounted for.
absent: set[tuple[int, str]] = set()

_INHERITED = object()
_journals: list[dict[tuple[int, str], Undo]] = []


@contextlib.contextmanager
def undone_afterwards() -> Iterator[None]:
    """Restore, when the block ends, whatever was wrapped or replaced inside it."""
    _journals.append({})
    try:
        yield
    finally:
        for undo in reversed(_journals.pop().values()):
            undo()


def replace(owner: object, name: str, value: object) -> Undo:
    """Set `owner.name`, which must exist or be in `absent`. Return a function that puts back what was there."""
    if not hasattr(owner, name) and (id(owner), name) not in absent:
        raise AttributeError(f"{owner!r} has no {name} to replace")
    previous = vars(owner).get(name, _INHERITED)

    def undo() -> None:
        if previous is not _INHERITED:
            setattr(owner, name, previous)
        elif name in vars(owner):
            delattr(owner, name)

    if _journals:
        _journals[-1].setdefault((id(owner), name), undo)
    setattr(owner, name, value)
    return undo


def wrap(owner: object, name: str, *also_bound_in: object) -> Callable[[Function], Function]:
    """Make `owner.name(...)` call the decorated function, with the original as its first argument.

    A function that passes on `**kwargs` must end its own parameters with `/`, or a caller's keyword could name one.
    `also_bound_in` are modules that imported the original by name. Only a name in `absent` may be missing.
    """

    def install(around: Function) -> Function:
        if (id(owner), name) in absent and not hasattr(owner, name):
            return around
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
