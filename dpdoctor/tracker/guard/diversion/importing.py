"""Lets the import system see the overlay. It calls `posix` directly, not `os`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace
from typing import Any

from dpdoctor.record.writes import is_installed
from dpdoctor.tracker.guard.diversion import listing, real, view
from dpdoctor.tracker.guard.diversion.table import table
from dpdoctor.tracker.guard.wrapping import errors_about


def install() -> None:
    machinery: Any = sys.modules["_frozen_importlib_external"]
    readers = {"stat": _stat, "listdir": listing.listdir, "getcwd": view.getcwd}
    machinery._os = SimpleNamespace(**{**vars(machinery._os), **readers})
    SourceFileLoader.set_data = _cache_bytecode  # type: ignore[method-assign,assignment]


def _stat(path: str) -> Any:
    if not table.in_use():
        return real.stat(path)
    with errors_about(path):
        place = view.locate(path, cached=True)
    status = real.stat(place.actual)
    if place.path not in table.entries:
        return status
    # A finder lists a folder again when its time changes, and a diverted write leaves the real time alone.
    return SimpleNamespace(st_mode=status.st_mode, st_size=status.st_size, st_mtime=status.st_mtime + table.version)


def _cache_bytecode(loader: SourceFileLoader, path: str, data: bytes, **kwargs: Any) -> None:
    """Divert the bytecode of installed packages, which the launcher keeps, and write no other."""
    if is_installed(path) and not os.path.exists(path):
        with suppress(OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(part := f"{path}.{os.getpid()}", "wb") as file:
                file.write(data)
            os.replace(part, path)
