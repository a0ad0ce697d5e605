"""Carries out the script's changes in the mirror, with the errors that the real disk would give."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dpdoctor.record.writes import SHARED_MEMORY
from dpdoctor.tracker.guard import log
from dpdoctor.tracker.guard.diversion import listing, policy, real, view
from dpdoctor.tracker.guard.diversion.table import DROP, IN_MIRROR, Update, table
from dpdoctor.tracker.guard.diversion.view import Place


def open_for_writing(path: Any, flags: int, mode: int, dir_fd: int | None) -> int:
    exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    with table.locked():
        place = view.locate(path, dir_fd, follow=not (exclusive or flags & os.O_NOFOLLOW))
        kind = real.kind(place.actual)
        if _ends_in_slash(path) and kind != stat.S_IFDIR:
            raise real.error(errno.EISDIR if flags & os.O_CREAT else errno.ENOTDIR if kind else errno.ENOENT)
        if not kind and not flags & os.O_CREAT:
            raise real.error(errno.ENOENT)
        if not kind or exclusive:
            with _creating(place, "write") as target:
                return real.open(target, flags, mode)
        target = place.actual
        if kind == stat.S_IFREG and flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
            target = _editable(place, "write", contents=not flags & os.O_TRUNC)
    # Outside the lock, because opening a pipe waits for its other end.
    return real.open(target, flags, mode)


def for_writing(path: Any, contents: bool) -> str:
    """Return the path that native code may write in place of `path`. `contents` keeps what the file holds."""
    with table.locked():
        place = view.locate(path)
        kind = real.kind(place.actual)
        if kind:
            return _editable(place, "write", contents) if kind == stat.S_IFREG else place.actual
        with _creating(place, "write") as target:
            return target


def for_changing(path: Any, dir_fd: int | None, follow: bool) -> str | None:
    """Return the path whose mode, owner or times may be set, or None for a real folder, which is left as it is."""
    with table.locked():
        place = view.locate(path, dir_fd, follow)
        if _existing_kind(place, path) in (stat.S_IFREG, stat.S_IFLNK) or _is_ours(place):
            return _editable(place, "change", contents=True)
        _report(place, "change")
        return None


@contextmanager
def creating(path: Any, dir_fd: int | None, action: str) -> Iterator[str]:
    """Yield the path at which to make a new file, folder or link."""
    with table.locked(), _creating(view.locate(path, dir_fd, follow=False), action) as target:
        yield target


def link(source: Any, source_fd: int | None, path: Any, dir_fd: int | None, follow: bool) -> None:
    with table.locked():
        old = view.locate(source, source_fd, follow)
        kind = _existing_kind(old, source)
        with creating(path, dir_fd, "write") as target:
            if kind == stat.S_IFDIR:
                raise real.error(errno.EPERM)
            # A link to the real file would be a way to write to it.
            shared = _editable(old, "change", contents=True)
            try:
                real.link(shared, target, follow_symlinks=False)
            except OSError as failure:
                if failure.errno != errno.EXDEV:
                    raise
                real.copy(shared, target)


def remove(path: Any, dir_fd: int | None, folder: bool) -> None:
    with table.locked():
        place = view.locate(path, dir_fd, follow=False)
        kind = _existing_kind(place, path)
        if folder != (kind == stat.S_IFDIR):
            raise real.error(errno.ENOTDIR if folder else errno.EISDIR)
        if folder and os.path.basename(os.fsdecode(path)) == ".":
            raise real.error(errno.EINVAL)
        if folder and listing.names(place):
            raise real.error(errno.ENOTEMPTY)
        _check_parent(place)
        if policy.is_open(place):
            (real.rmdir if folder else real.unlink)(place.actual)
            if place.untouched and not folder:
                return
        else:
            _report(place, "remove")
        table.commit(*_vacate(place, folder))
        real.purge(place.mirrored)


def rename(source: Any, source_fd: int | None, path: Any, dir_fd: int | None) -> None:
    with table.locked():
        old = view.locate(source, source_fd, follow=False)
        new = view.locate(path, dir_fd, follow=False)
        folder = _existing_kind(old, source) == stat.S_IFDIR
        if _ends_in_slash(path) and not folder:
            raise real.error(errno.ENOTDIR)
        if real.kind(new.actual) and os.path.samestat(real.lstat(old.actual), real.lstat(new.actual)):
            return
        _check_rename(old, new, folder)
        inside = table.below(old.path) if folder else []
        ours = _is_ours(old)
        movable = ours and not inside
        if old.in_mirror or not ours:
            _report(old, "rename")
        updates = [(entry, DROP) for entry, _ in table.below(new.path)] if folder else []

        if policy.is_open(new):
            if movable:
                real.move(old.actual, new.path)
            else:
                real.purge(new.path)
                _copy_as_seen(old, new.path)
        else:
            _report(new, "write")
            real.make_parents(new.mirrored)
            if folder:
                real.purge(new.mirrored)
            if movable or old.in_mirror:
                real.move(old.actual, new.mirrored)
                updates.append((new.path, IN_MIRROR))
            else:
                real.purge(new.mirrored)
                if real.kind(old.mirrored):
                    real.move(old.mirrored, new.mirrored)
                updates.append((new.path, old.actual))
            updates += [(new.path + entry[len(old.path) :], value) for entry, value in inside]
        table.commit(*_vacate(old, folder), *updates)
        real.purge(old.mirrored)


def _check_rename(old: Place, new: Place, folder: bool) -> None:
    if new.path.startswith(old.path + "/"):
        raise real.error(errno.EINVAL)
    if old.path.startswith(new.path + "/"):
        raise real.error(errno.ENOTEMPTY)
    kind = real.kind(new.actual)
    if kind and folder != (kind == stat.S_IFDIR):
        raise real.error(errno.ENOTDIR if folder else errno.EISDIR)
    if kind and folder and listing.names(new):
        raise real.error(errno.ENOTEMPTY)
    _check_parent(old)
    _check_parent(new)


@contextmanager
def _creating(place: Place, action: str) -> Iterator[str]:
    if real.kind(place.actual):
        raise real.error(errno.EEXIST)
    _check_parent(place)
    # A folder in /dev/shm is no shared memory, and would outlive the run.
    if policy.is_open(place) and not (action == "mkdir" and os.path.dirname(place.path) == SHARED_MEMORY):
        yield place.path
        return
    real.make_parents(place.mirrored)
    yield place.mirrored
    _report(place, action)
    if not place.in_mirror:
        table.commit((place.path, IN_MIRROR))


def _editable(place: Place, action: str, contents: bool) -> str:
    """Return the path of a file that the run may change, after copying it to the mirror if it is a real one."""
    if _is_ours(place):
        return place.actual
    if action == "write":
        real.check_writable(place.actual)
    real.make_parents(place.mirrored)
    real.purge(place.mirrored)  # a copy that a killed process left half made
    real.copy(place.actual, place.mirrored, contents)
    _report(place, action)
    table.commit((place.path, IN_MIRROR))
    return place.mirrored


def _vacate(place: Place, folder: bool) -> list[Update]:
    """Return the updates after which the script finds nothing at a place."""
    updates = [(entry, DROP) for entry, _ in table.below(place.path)] if folder else []
    if place.untouched and not real.kind(place.actual):
        return updates
    if place.actual == place.path and policy.is_open(_parent(place)):
        return updates
    return [*updates, (place.path, IN_MIRROR)]


def _copy_as_seen(place: Place, target: str) -> None:
    real.copy(place.actual, target)
    if real.kind(place.actual) == stat.S_IFDIR:
        for name in listing.names(place):
            _copy_as_seen(view.child(place, name), f"{target}/{name}")


def _is_ours(place: Place) -> bool:
    return place.in_mirror or policy.is_open(place)


def _existing_kind(place: Place, spelling: Any) -> int:
    kind = real.kind(place.actual)
    if not kind:
        raise real.error(errno.ENOENT)
    if kind != stat.S_IFDIR and _ends_in_slash(spelling):
        raise real.error(errno.ENOTDIR)
    return kind


def _parent(place: Place) -> Place:
    return view.locate(os.path.dirname(place.path), cached=True)


def _check_parent(place: Place) -> None:
    real.check_writable(_parent(place).actual)


def _ends_in_slash(path: Any) -> bool:
    return os.fsdecode(path).endswith("/")


def _report(place: Place, action: str) -> None:
    log.add(action, place.path, bool(real.kind(place.path)))
