"""Runs other text in a file's place, under the file's own name. Nothing on disk is copied or changed."""

from __future__ import annotations

import builtins
import io
import linecache
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType
from typing import Any

from dpdoctor.codemod.experiment import coverage
from dpdoctor.compat.imports import when_imported
from dpdoctor.compat.patch import wrap
from dpdoctor.record.proof import SURVEYOR, Experiment

_shown: dict[str, str] = {}
_run: dict[str, str] = {}


def substitute(experiment: Experiment) -> None:
    _shown.update(experiment.sources)
    _run.update(experiment.sources | experiment.marked)
    if not _run:
        return
    # Until torch is imported and the survey begins.
    vars(builtins)[SURVEYOR] = lambda number, value: value
    coverage.install()

    # Imports get their code here, whether from the text or from cached bytecode.
    @wrap(SourceFileLoader, "get_code")
    def get_code(original: Any, loader: SourceFileLoader, name: str) -> Any:
        return _code_of(loader.path) or original(loader, name)

    def cover_spawned_processes(runpy: Any) -> None:
        # A spawned process reads the main script again, through this.
        @wrap(runpy, "_get_code_from_file")
        def read(original: Any, *args: str) -> Any:
            code = _code_of(args[-1])
            if code is None:
                return original(*args)
            # Before Python 3.12 it is given a name as well, and returns the path too.
            return (code, args[-1]) if len(args) > 1 else code

    when_imported("runpy", cover_spawned_processes)
    sys.meta_path.append(_NewModules())
    if os.path.realpath(sys.argv[0]) in _run:
        sys.path_hooks.insert(0, _Script)


def _code_of(path: str) -> CodeType | None:
    real = os.path.realpath(path)
    if real not in _run:
        return None
    if real in _shown:
        # For tracebacks and TorchScript. An entry with no time is never checked against the disk.
        linecache.cache[path] = (len(_shown[real]), None, io.StringIO(_shown[real], None).readlines(), path)
    return compile(_run[real], path, "exec", dont_inherit=True)


class _NewModules:
    """Finds a module that a patch adds, and that is not on disk."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        files = (os.path.join(os.path.realpath(folder), f"{name}.py") for folder in sys.path)
        file = next((file for file in files if file in _run), None)
        return spec_from_file_location(name, file) if file else None


class _Script:
    """Python reads a script itself, unless a path hook claims it, as one does a zip file."""

    def __init__(self, path: str) -> None:
        if os.path.realpath(path) != os.path.realpath(sys.argv[0]):
            raise ImportError
        sys.path_hooks.remove(_Script)
        self._path = path

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin=self._path) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile(f"__import__('sys').modules[{__name__!r}]._run_script(globals())", __file__, "exec")


def _run_script(namespace: dict[str, Any]) -> None:
    """Run the script, after undoing all that tells a zip file's `__main__` from one."""
    path = namespace["__file__"]
    sys.path_importer_cache.pop(path, None)
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    namespace.update(__spec__=None, __package__=None, __loader__=SourceFileLoader("__main__", path))
    exec(_code_of(path) or "", namespace)
