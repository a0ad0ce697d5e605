"""Copies beforehand the files and folders that overlayfs could not copy when the script changes them."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import stat
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from dpdoctor.record.writes import is_inside

# The copies are held in memory, and made again for each run.
_MAX_BYTES = 256 << 20
_MAX_FILE_BYTES_OUTSIDE_CWD = 1 << 20
_MAX_SEARCHED_ENTRIES = 5000
_MAX_TREE_ENTRIES, _MAX_TREE_BYTES = 500, 32 << 20


def foreign_paths(searched: Iterable[str], named: Sequence[str]) -> set[str]:
    """Return the writable paths that may have an owner or a group which a user namespace cannot map.

    The `searched` folders are walked, nearest entries first. A `named` folder counts for the folders above it.
    """
    ours = (os.geteuid(), os.getegid())
    statuses = _statuses([*named, *itertools.islice(_breadth_first(searched), _MAX_SEARCHED_ENTRIES)])
    foreign = {path for path, status in statuses.items() if (status.st_uid, status.st_gid) != ours}
    return {path for path in foreign | set(filter(os.path.isdir, named)) if os.access(path, os.W_OK)}


def copy_paths(folder: str, paths: Iterable[str], layer: str) -> set[str]:
    """Copy `paths` from `folder` to `layer`, and return those that fitted. A folder is copied without its entries."""
    copied, room, cwd = set(), _MAX_BYTES, {os.getcwd()}
    for path, status in sorted(_statuses(paths).items(), key=lambda item: item[1].st_size):
        target = os.path.join(layer, os.path.relpath(path, folder))
        limit = room if is_inside(path, cwd) else min(room, _MAX_FILE_BYTES_OUTSIDE_CWD)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if stat.S_ISDIR(status.st_mode):
            os.makedirs(target, exist_ok=True)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(path), target)
        elif stat.S_ISREG(status.st_mode) and status.st_size <= limit and os.access(path, os.R_OK | os.W_OK):
            room -= status.st_size
            shutil.copy2(path, target)
        else:
            continue
        copied.add(path)
    return copied


def small_tree(folder: str) -> list[str] | None:
    """Return all that lies beneath a folder, or None if that is too much to copy."""
    statuses = _statuses(itertools.islice(_breadth_first([folder]), _MAX_TREE_ENTRIES + 1))
    is_small = len(statuses) <= _MAX_TREE_ENTRIES and sum(s.st_size for s in statuses.values()) <= _MAX_TREE_BYTES
    return list(statuses) if is_small else None


def _statuses(paths: Iterable[str]) -> dict[str, os.stat_result]:
    statuses = {}
    for path in paths:
        with contextlib.suppress(OSError):
            statuses[path] = os.lstat(path)
    return statuses


def _breadth_first(folders: Iterable[str]) -> Iterator[str]:
    pending = deque(folders)
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.popleft()) as entries:
            for entry in entries:
                yield entry.path
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
