"""Says which writes may reach the real disk."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from types import FrameType

from dpdoctor.probe.guard.table import table
from dpdoctor.probe.guard.view import Place
from dpdoctor.record.writes import is_inside

# Set while tempfile makes a file or a folder.
in_tempfile: ContextVar[bool] = ContextVar("in_tempfile", default=False)
# Set while a download runs: the real files that it has written so far.
download: ContextVar[set[str] | None] = ContextVar("download", default=None)

_COMPILER_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_HOME", "TORCH_EXTENSIONS_DIR")
_COMPILERS = (
    "torch._inductor.",
    "torch._dynamo.",
    "torch._functorch.",
    "torch.utils.cpp_extension.",
    "triton.",
)

_open_folders = {"/dev", "/proc", "/sys"}
_compiler_caches: set[str] = set()
_temp_folders: set[str] = set()


def configure(exempt: Sequence[str]) -> None:
    _open_folders.update(os.path.realpath(folder) for folder in (*exempt, "/dev/shm"))
    chosen = [os.environ.get(variable) for variable in ("TMPDIR", "TEMP", "TMP")]
    _temp_folders.update(os.path.realpath(folder) for folder in (*chosen, "/tmp", "/var/tmp") if folder)
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    _compiler_caches.update(
        os.path.realpath(os.path.expanduser(folder)) for folder in ("~/.triton", f"{cache}/torch_extensions")
    )


def is_open(place: Place) -> bool:
    """Whether the place is on the real disk and anything may be done to it."""
    if place.actual != place.path:
        return False
    return (
        is_inside(place.path, _open_folders) or is_inside(place.path, table.temporary) or is_compiler_cache(place.path)
    )


def is_own_download(place: Place) -> bool:
    """Whether a download is at work on something that a download of this run made."""
    return download.get() is not None and place.actual == place.path and place.path in table.downloaded


def is_in_temp_folder(place: Place) -> bool:
    return place.actual == place.path and os.path.dirname(place.path) in _temp_folders


def is_compiler_cache(path: str) -> bool:
    """Native compilers read these files, so they have to be real."""
    if is_inside(path, _compiler_caches):
        return True
    if any(path.startswith(f"{folder}/torchinductor_") for folder in _temp_folders):
        return True
    # A folder that the user chose may hold other things too, so it is open to the compiler alone.
    chosen = [os.environ[name] for name in _COMPILER_VARIABLES if os.environ.get(name)]
    return bool(chosen) and _compiler_is_calling() and is_inside(path, set(map(os.path.realpath, chosen)))


def _compiler_is_calling() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(_COMPILERS):
            return True
        if module == "__main__.":
            break
        frame = frame.f_back
    return False
