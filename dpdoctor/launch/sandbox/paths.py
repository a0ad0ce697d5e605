"""Finds the paths that a script is likely to use, before it starts."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Sequence

from dpdoctor.record.writes import is_kernels


def from_arguments(arguments: Sequence[str]) -> list[str]:
    return _existing(arguments, os.getcwd())


def from_environment() -> list[str]:
    return _existing([*os.environ.values(), os.path.expanduser("~/.cache"), "/tmp", "/var/tmp"], "/")


def pipes(arguments: Sequence[str]) -> list[str]:
    """Return the named pipes that an argument or a variable names."""
    return [path for path in [*from_arguments(arguments), *from_environment()] if _is(stat.S_IFIFO, path)]


def sockets() -> set[str]:
    """Return the paths at which servers listen."""
    with open("/proc/net/unix", errors="surrogateescape") as table:
        paths = {os.path.realpath(line[line.index(" /") + 1 : -1]) for line in table if " /" in line}
    return {path for path in paths if _is(stat.S_IFSOCK, path)}


def _is(kind: int, path: str) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_IFMT(os.stat(path).st_mode) == kind
    return False


def _existing(words: Sequence[str], folder: str) -> list[str]:
    """Return the paths that the words may name, each cut back to the part that exists."""
    found = []
    for word in words:
        path = os.path.realpath(os.path.join(folder, word.rpartition("=")[2]))
        while not os.path.exists(path):
            path = os.path.dirname(path)
        if path != folder and not is_kernels(path):
            found.append(path)
    return list(dict.fromkeys(found))
