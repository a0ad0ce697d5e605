"""Spares the garbage collector the walks over torch's 300,000 objects that can change nothing for the script.

While the script itself runs the collector is left alone, because it decides when tensors in cycles are freed.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import sys
from collections.abc import Iterator
from typing import Any

from dpdoctor.hooks.imports import around_import

# Every optimizer imports the second.
_LARGE_PACKAGES = ("torch", "torch._dynamo")
_OUT_OF_REACH = 1 << 30
_PLAIN_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


def spare() -> None:
    for name in _LARGE_PACKAGES:
        around_import(name, full_collections_put_off)
    atexit.register(skip_idle_teardown)


@contextlib.contextmanager
def full_collections_put_off() -> Iterator[None]:
    """Python makes one each time the heap has grown by a quarter. This leaves one, just after the block."""
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], _OUT_OF_REACH)
    ours = gc.get_threshold()
    try:
        yield
    finally:
        if gc.get_threshold() == ours:
            gc.set_threshold(*usual)


def skip_idle_teardown() -> None:
    """Taking torch apart takes a second. That is skipped unless it would flush a file or run another's finalizer."""
    if "torch" not in sys.modules:
        return
    objects = gc.get_objects()
    # By id, since a metaclass may make its classes unhashable.
    kinds = {id(kind): kind for kind in map(type, objects)}
    finalized = {key for key, kind in kinds.items() if _has_foreign_finalizer(kind)}
    if all(_is_settled_file(found) for found in objects if id(type(found)) in finalized):
        gc.freeze()


def _has_foreign_finalizer(kind: type) -> bool:
    return any("__del__" in vars(base) and not str(base.__module__).startswith("dpdoctor.") for base in kind.__mro__)


def _is_settled_file(found: Any) -> bool:
    """Whether it is a file with nothing left to write. Python flushes the standard streams by itself."""
    if type(found) not in _PLAIN_FILES:
        return False
    try:
        if found.closed or not found.writable() or type(found) is io.FileIO:
            return True
        return any(found in (stream, getattr(stream, "buffer", None)) for stream in (sys.stdout, sys.stderr))
    except ValueError:
        # It was detached from its buffer.
        return False
