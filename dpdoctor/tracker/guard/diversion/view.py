"""Finds where a path of the script's really lies, following links as the kernel would."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import sys
from typing import Any, NamedTuple

from dpdoctor.tracker.guard import faults
from dpdoctor.tracker.guard.diversion import real
from dpdoctor.tracker.guard.diversion.table import IN_MIRROR, table

# Marks a real path that we gave to native code, in case that code hands it back to Python.
ALREADY_REAL = "/././"

# These lead to open descriptors, not to paths.
_KERNEL_LINKS = ("/proc/", "/dev/fd", "/dev/std")
_MAX_LINKS = 40
_MAX_CACHED = 50_000


class Place(NamedTuple):
    path: str  # as the script sees it: absolute and free of links
    actual: str  # on the real disk
    untouched: bool  # the way there met no entry, so the script's own spelling leads to the same file

    @property
    def mirrored(self) -> str:
        return table.mirror + self.path

    @property
    def in_mirror(self) -> bool:
        return self.actual == self.mirrored


_ROOT = Place("/", "/", True)


def locate(path: Any, dir_fd: int | None = None, follow: bool = True, cached: bool = False) -> Place:
    """Resolve a path whose last part need not exist. Only reads may use the cache of folders."""
    text = os.fsdecode(path)
    if not text:
        raise real.error(errno.ENOENT)
    if text[0] != "/":
        start = getcwd() if dir_fd is None else descriptor_path(dir_fd)
        text = f"{start}/{text}"
    elif text.startswith(ALREADY_REAL):
        text = as_seen(os.path.normpath(text))
    return _resolve(text.rstrip("/"), follow, table.folders if cached else {}, 0)


def for_reading(path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
    """Return what to give the real function in place of `path`: the same object, if that will do."""
    if isinstance(path, int) or not table.in_use():
        return path
    spelling = os.fspath(path)
    slash = "/" if spelling[-1:] in ("/", b"/") else ""
    place = locate(spelling, dir_fd, follow or bool(slash), cached=True)
    if place.untouched:
        return path
    return os.fsencode(place.actual + slash) if isinstance(spelling, bytes) else place.actual + slash


def child(parent: Place, name: str) -> Place:
    path = f"{parent.path}/{name}" if parent.path != "/" else "/" + name
    names = table.entries.get(parent.path)
    entry = names.get(name) if names else None
    if entry is not None:
        return Place(path, table.mirror + path if entry == IN_MIRROR else entry, False)
    return Place(path, path if parent.actual == parent.path else f"{parent.actual}/{name}", parent.untouched)


@faults.checked()
def getcwd() -> str:
    return as_seen(real.getcwd()) if table.in_use() else real.getcwd()


def descriptor_path(descriptor: int) -> str:
    os.fstat(descriptor)  # for its error
    if sys.platform == "darwin":
        actual = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    else:
        actual = real.readlink(f"/proc/self/fd/{descriptor}")
    return as_seen(actual)


def as_seen(actual: str) -> str:
    """Return the path at which the script sees what lies at a path on the real disk."""
    if actual.startswith(table.mirror + "/"):
        return actual[len(table.mirror) :]
    head = actual if table.moved else ""
    while head:
        if head in table.moved:
            return table.moved[head] + actual[len(head) :]
        head = head.rpartition("/")[0]
    return actual


def _resolve(path: str, follow: bool, cache: dict[str, Place], links: int) -> Place:
    head, _, name = path.rpartition("/")
    parent = cache.get(head) or _folder(head, cache, links)
    if name in ("", "."):
        return parent
    if name == "..":
        place = _folder(parent.path.rpartition("/")[0], cache, links)
        return place if parent.untouched else place._replace(untouched=False)
    place = child(parent, name)
    if not follow or place.path.startswith(_KERNEL_LINKS):
        return place
    try:
        target = real.readlink(place.actual)
    except OSError:
        return place
    if links == _MAX_LINKS:
        raise real.error(errno.ELOOP)
    end = _resolve(os.path.join(parent.path, target).rstrip("/"), True, cache, links + 1)
    return end if place.untouched else end._replace(untouched=False)


def _folder(path: str, cache: dict[str, Place], links: int) -> Place:
    if not path:
        return _ROOT
    if path == table.mirror:
        # tempfile and native code are given paths in the mirror. They are other names for the script's.
        return _ROOT._replace(untouched=False)
    place = _resolve(path, True, cache, links)
    if not stat.S_ISDIR(real.stat(place.actual).st_mode):
        raise real.error(errno.ENOTDIR)
    if place.untouched and len(cache) < _MAX_CACHED:
        cache[path] = place
    return place
