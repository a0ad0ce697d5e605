"""Lists a folder as the script should see it: the real entries, with the run's changes laid over them."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Generator, Iterator
from typing import Any

from dpdoctor.tracker.guard.diversion import real, view
from dpdoctor.tracker.guard.diversion.table import table
from dpdoctor.tracker.guard.diversion.view import Place
from dpdoctor.tracker.guard.wrapping import errors_about


def names(folder: Place) -> list[str]:
    changed = _changed(folder)
    kept = [name for name in real.listdir(folder.actual) if name not in changed]
    return kept + [name for name, exists in changed.items() if exists]


def listdir(path: Any = None) -> list[Any]:
    if not table.in_use():
        return real.listdir(path)
    with errors_about(path):
        found = names(_locate(path))
    return [os.fsencode(name) for name in found] if isinstance(_prefix(path), bytes) else found


def scandir(path: Any = None) -> Iterator[Any]:
    if not table.in_use():
        return real.scandir(path)
    with errors_about(path):
        folder = _locate(path)
        return _Scan(folder, _prefix(path), real.scandir(path if folder.untouched else folder.actual))


def _locate(path: Any) -> Place:
    if isinstance(path, int):
        return view.locate(".", path, cached=True)
    return view.locate(_prefix(path), cached=True)


def _prefix(path: Any) -> Any:
    return "." if path is None else "" if isinstance(path, int) else os.fspath(path)


def _changed(folder: Place) -> dict[str, bool]:
    """Return the names that have an entry, and whether each exists."""
    changed = {
        name: bool(real.kind(view.child(folder, name).actual)) for name in list(table.entries.get(folder.path, ()))
    }
    if folder.path == os.path.dirname(table.scratch):
        changed[os.path.basename(table.scratch)] = False
    return changed


class _Scan:
    """Stands in for the iterator of `os.scandir`."""

    def __init__(self, folder: Place, prefix: Any, entries: Any) -> None:
        self._real, self._folder = entries, prefix
        self._merged = _merge(folder, prefix, entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        with errors_about(self._folder):
            return next(self._merged)

    def __enter__(self) -> Iterator[Any]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._merged.close()
        self._real.close()


def _merge(folder: Place, prefix: Any, entries: Any) -> Generator[Any, None, None]:
    changed = _changed(folder)
    for entry in entries:
        name = os.fsdecode(entry.name)
        if name not in changed:
            # A real link may lead to a file that the run has changed.
            yield entry if folder.untouched and not entry.is_symlink() else _Entry(folder, prefix, name)
    yield from (_Entry(folder, prefix, name) for name, exists in changed.items() if exists)


class _Entry:
    """Stands in for `os.DirEntry`."""

    def __init__(self, folder: Place, prefix: Any, name: str) -> None:
        self.name = os.fsencode(name) if isinstance(prefix, bytes) else name
        self.path: Any = os.path.join(prefix, self.name)
        self._seen_at = os.path.join(folder.path, name)

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        with errors_about(self.path):
            actual = view.for_reading(self._seen_at, None, follow_symlinks)
            return real.stat(actual, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, test: Callable[[int], bool], follow: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False
