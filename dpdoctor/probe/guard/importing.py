"""Lets the import system see the overlay. It calls `posix` directly, not `os`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace
from typing import Any

from dpdoctor.probe.guard import listing, real, view
from dpdoctor.probe.guard.table import table
from dpdoctor.probe.guard.wrapping import naming

_set_data = SourceFileLoader.set_data


def install() -> None:
    machinery: Any = sys.modules["_frozen_importlib_external"]
    readers = {"stat": _stat, "listdir": listing.listdir, "getcwd": view.getcwd}
    machinery._os = SimpleNamespace(**{**vars(machinery._os), **readers})
    SourceFileLoader.set_data = _cache_bytecode  # type: ignore[method-assign,assignment]


def _stat(path: str) -> Any:
    if not table.in_use():
        return real.stat(path)
    with naming(path):
        place = view.locate(path, cached=True)
    status = real.stat(place.actual)
    if place.path not in table.entries:
        return status
    # A finder lists a folder again when its time changes, and a diverted write leaves the real time alone.
    return SimpleNamespace(st_mode=status.st_mode, st_size=status.st_size, st_mtime=status.st_mtime + table.version)


def _cache_bytecode(loader: SourceFileLoader, path: str, data: bytes, **kwargs: Any) -> None:
    """Write bytecode only for a real source file, and never over bytecode that exists."""
    with suppress(OSError), naming(path):
        if view.locate(loader.path).untouched and not real.kind(path) and os.path.isfile(loader.path):
            _set_data(loader, path, data, **kwargs)
