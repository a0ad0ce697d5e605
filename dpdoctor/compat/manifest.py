"""Checks the installed torch against `torch_names.MANIFEST`, without importing any part of it."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from dpdoctor.compat import patch
from dpdoctor.compat.imports import when_imported
from dpdoctor.compat.torch_names import MANIFEST, NEWEST_TESTED, Names
from dpdoctor.errors import DpdoctorError
from dpdoctor.record.exchange import release_of


def check(torch: ModuleType, notes: list[str], skip: Collection[str] = ()) -> None:
    """Check the manifest, but for the parts in `skip`. A name is checked now, or when its module is imported.

    A missing name raises `DpdoctorError`, or adds to `notes` if only a detail is lost. Call this before patching.
    """
    version = str(torch.__version__)
    release = release_of(version)
    newest = "{}.{}".format(*NEWEST_TESTED)
    builds = {None: True, "cuda": torch.version.cuda is not None, "nccl": hasattr(torch._C, "_nccl_version")}
    if release > NEWEST_TESTED:
        notes.append(f"torch {version} is newer than {newest}, the newest that dpdoctor was tested with.")

    def check_entry(entry: Names, torch_to_use: str, module: ModuleType | None) -> None:
        owner = _follow(module, entry.path)
        missing = [name for name in entry.names if not _exists(owner, name, entry.used_in)]
        if missing and release >= entry.since and builds[entry.build]:
            cause = f"torch {version} has no {', '.join(f'{entry.prefix}.{name}' for name in missing)}"
            if not entry.without:
                raise DpdoctorError(f"{cause}, which dpdoctor needs.", f"Install {torch_to_use} up to {newest}.")
            notes.append(f"{cause}, so {entry.without}.")
        patch.absent.update((id(owner), name) for name in (entry.names if entry.used_in else missing))

    for part, entries in MANIFEST.items():
        torch_to_use = "a CUDA build of a torch release" if part == "cuda" else "a torch release"
        for entry in () if part in skip else entries:
            _when_loaded(entry.module, functools.partial(check_entry, entry, torch_to_use))


def _when_loaded(name: str, callback: Callable[[ModuleType | None], None]) -> None:
    """Call back with the module once it is imported, or with None if its package has no such module."""

    def look_in(package: ModuleType | None) -> None:
        if package is not None and (name in sys.modules or importlib.util.find_spec(name)):
            when_imported(name, callback)
        else:
            callback(None)

    if name in sys.modules:
        callback(sys.modules[name])
    else:
        _when_loaded(name.rpartition(".")[0], look_in)


def _follow(owner: Any, path: str) -> Any:
    """Return the attribute at this dotted path, or None."""
    for name in filter(None, path.split(".")):
        owner = None if owner is None else getattr(owner, name, None)
    return owner


def _exists(owner: Any, name: str, used_in: str) -> bool:
    if used_in:
        code = _follow(inspect.unwrap(_follow(owner, used_in)), "__code__")
        return code is not None and name in (*code.co_names, *code.co_consts)
    path, _, last = name.rpartition(".")
    parent = _follow(owner, path)
    return parent is not None and hasattr(parent, last)
