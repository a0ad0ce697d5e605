"""Records the files that a rank writes from their start, whether or not the write guard is on."""

from __future__ import annotations

import builtins
import io
import os
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from dpdoctor.compat import frames
from dpdoctor.compat.imports import when_imported
from dpdoctor.compat.patch import replace, wrap
from dpdoctor.record.writes import is_inside, is_installed, is_kernels
from dpdoctor.strategies.ddp.record import FileWrite, RankObservations
from dpdoctor.tracker.guard.wrapping import Builtin
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers.base import Watcher

_MAX_WRITES = 200
_MAX_WRITES_OF_A_LINE = 16
# Libraries share these between processes on purpose, under locks of their own.
_CACHE = re.compile(r"/(\.cache|\.triton|__pycache__|torchinductor_[^/]*|torch_extensions)/|[./]lock$")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def is_librarys_own(path: str) -> bool:
    """Return whether the path is a device, a cache or a part of an installed package."""
    caches = {os.path.abspath(folder) for name in _CACHE_VARIABLES if (folder := os.environ.get(name))}
    return is_kernels(path) or is_installed(path) or _CACHE.search(path) is not None or is_inside(path, caches)


class _FileWrites(Watcher):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # None until the process has joined a group of several ranks.
        self.rank: int | None = None

    def joined(self) -> None:
        if dist.get_world_size() > 1:
            if self.rank is None:
                _watch_open(self.wrote)
            self.rank = dist.get_rank()

    def wrote(self, file: Any, is_text: bool = False) -> None:
        writes = self._session.trace.observations.of(RankObservations).file_writes
        if self.rank is None or not isinstance(file, str | bytes | os.PathLike) or len(writes) >= _MAX_WRITES:
            return
        path, site = os.path.abspath(os.fsdecode(file)), frames.user_site()
        if is_librarys_own(path):
            return
        checksum = zlib.crc32(os.fsencode(path))
        earlier = [write.path_checksum for write in writes if write.site == site]
        if checksum not in earlier and len(earlier) < _MAX_WRITES_OF_A_LINE:
            shown = os.fsencode(file).decode(errors="replace")
            writes.append(FileWrite(self.rank, shown, checksum, site, is_text))


def _watch_open(wrote: Callable[[Any, bool], None]) -> None:
    original = builtins.open

    def open_file(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        opened = original(file, mode, *args, **kwargs)
        # Ranks may append to one log, or update their own parts of one file. With an opener, tempfile names a folder.
        if "w" in mode and "opener" not in kwargs and not _caller_is_ours():
            wrote(file, "b" not in mode)
        return opened

    stand_in = Builtin("io", original, open_file)
    replace(builtins, "open", stand_in)
    replace(io, "open", stand_in)


def _caller_is_ours() -> bool:
    """Return whether dpdoctor itself called `open`, as it does to save the trace."""
    # Past this function, `open_file` and its stand-in. At exit there may be no caller in Python.
    caller = sys._getframe(2).f_back
    return caller is not None and frames.is_ours(caller.f_code.co_filename)


def watch(session: Session) -> None:
    writes = _FileWrites(session)

    # Only a rank's `open` is replaced, so other scripts are left as they are.
    @wrap(dist.distributed_c10d, "init_process_group", dist, dist.device_mesh)
    def join(original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        writes.joined()

    # These two write from native code.
    @wrap(torch.serialization, "save", torch)
    def save(original: Any, /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        writes.wrote(f)
        return original(obj, f, *args, **kwargs)

    def save_tensors(original: Any, tensors: Any, /, filename: Any, *args: Any, **kwargs: Any) -> Any:
        writes.wrote(filename)
        return original(tensors, filename, *args, **kwargs)

    when_imported("safetensors.torch", session.shielded(lambda module: wrap(module, "serialize_file")(save_tensors)))
