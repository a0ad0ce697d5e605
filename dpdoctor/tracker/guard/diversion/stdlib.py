"""Puts the overlay behind `open` and the functions of `os`. pathlib, shutil and the rest build on those."""

from __future__ import annotations

import _io
import io
import operator
import os
import sys
from abc import ABCMeta
from typing import Any

from dpdoctor.tracker.guard.diversion import changes, listing, real, view
from dpdoctor.tracker.guard.diversion.table import table
from dpdoctor.tracker.guard.wrapping import Builtin, Function, errors_about

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NAMELESS = getattr(os, "O_TMPFILE", -1)

_io_open: Function = io.open
_RealFileIO = io.FileIO


def install() -> None:
    replacements: dict[str, Function] = {
        "access": _access,
        "getcwd": view.getcwd,
        "getcwdb": lambda: os.fsencode(view.getcwd()),
        "link": _link,
        "listdir": listing.listdir,
        "open": _os_open,
        "remove": _unlink,
        "rename": _rename,
        "replace": _rename,
        "rmdir": _rmdir,
        "scandir": listing.scandir,
        "symlink": _symlink,
        "truncate": _truncate,
        "unlink": _unlink,
    }
    for wrap, option, names in (
        (_reading, True, ("chdir", "getxattr", "listxattr", "pathconf", "stat", "statvfs")),
        (_reading, False, ("lstat", "readlink")),
        (_changing, True, ("chflags", "chmod", "chown", "removexattr", "setxattr", "utime")),
        (_changing, False, ("lchflags", "lchmod", "lchown")),
        (_making, True, ("mkdir",)),
        (_making, False, ("mkfifo", "mknod")),
    ):
        replacements.update({name: wrap(getattr(os, name), option) for name in names if hasattr(os, name)})

    stand_ins: dict[int, Any] = {id(_io_open): Builtin("io", _io_open, _open), id(_RealFileIO): FileIO}
    for name, replacement in replacements.items():
        original = getattr(os, name)
        stand_ins[id(original)] = Builtin("os", original, replacement)
    for supported in (
        os.supports_dir_fd,
        os.supports_fd,
        os.supports_follow_symlinks,
        os.supports_effective_ids,
    ):
        supported.update([stand_ins[id(function)] for function in supported if id(function) in stand_ins])
    _rebind(stand_ins)


def _rebind(stand_ins: dict[int, Any]) -> None:
    """Replace the originals wherever they are held, also by modules that were imported before us."""
    holders: list[Any] = [
        module
        for name, module in list(sys.modules.items())
        if name != "posix" and not name.startswith("dpdoctor.tracker.guard")
    ]
    holders.append(getattr(sys.modules.get("pathlib"), "_NormalAccessor", None))  # Python 3.10
    holders.append(getattr(sys.modules.get("glob"), "_StringGlobber", None))  # Python 3.13
    for holder in filter(None, holders):
        # Not vars(): that would wake a module that loads lazily.
        get = type.__getattribute__ if isinstance(holder, type) else object.__getattribute__
        for name, value in list(get(holder, "__dict__").items()):
            function = value.__func__ if type(value) is staticmethod else value
            if id(function) in stand_ins and not (holder is _io and name == "FileIO"):
                setattr(holder, name, stand_ins[id(function)])
    # tempfile keeps os.unlink as a default argument.
    closer = getattr(sys.modules.get("tempfile"), "_TemporaryFileCloser", object)
    for method in vars(closer).values():
        if getattr(method, "__defaults__", None):
            method.__defaults__ = tuple(stand_ins.get(id(value), value) for value in method.__defaults__)


def _open(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Function | None = None,
) -> Any:
    # Through an opener the file keeps the script's path as its name. The script's own opener calls os.open.
    return _io_open(file, mode, buffering, encoding, errors, newline, closefd, opener or _opener)


def _opener(path: Any, flags: int) -> int:
    return _os_open(path, flags, 0o666)


class _FileIOType(ABCMeta):
    """Makes `isinstance` accept files of the original `FileIO` class, which `open` still makes."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, _RealFileIO) if cls is FileIO else super().__subclasscheck__(subclass)


class FileIO(io.FileIO, metaclass=_FileIOType):
    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Function | None = None) -> None:
        super().__init__(file, mode, closefd, opener or _opener)


def _os_open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    with errors_about(path):
        if flags & _WRITING and flags & _NAMELESS != _NAMELESS:
            return changes.open_for_writing(path, flags, operator.index(mode), dir_fd)
        actual = view.for_reading(path, dir_fd, not flags & os.O_NOFOLLOW)
        return real.open(actual, flags, mode, dir_fd=dir_fd)


def _reading(function: Function, follows: bool) -> Function:
    def read(path: Any, *args: Any, **kwargs: Any) -> Any:
        if not table.in_use():
            return function(path, *args, **kwargs)
        with errors_about(path):
            actual = view.for_reading(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", follows))
            return function(actual, *args, **kwargs)

    return read


def _access(path: Any, mode: int, **kwargs: Any) -> bool:
    try:
        with errors_about(path):
            actual = view.for_reading(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True))
    except OSError:
        return False
    return real.access(actual, mode, **kwargs)


def _changing(function: Function, follows: bool) -> Function:
    def change(path: Any, *args: Any, **kwargs: Any) -> None:
        with errors_about(path):
            target: int | str | None = path
            if not isinstance(path, int):
                follow = kwargs.get("follow_symlinks", follows)
                target = changes.for_changing(path, kwargs.pop("dir_fd", None), follow)
            if target is not None:
                function(target, *args, **kwargs)

    return change


def _making(function: Function, folder: bool) -> Function:
    def make(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        with errors_about(path), changes.creating(path, dir_fd, "mkdir" if folder else "write") as target:
            function(target, *args, **kwargs)

    return make


def _truncate(path: Any, length: int) -> None:
    if isinstance(path, int):
        os.ftruncate(path, length)
        return
    descriptor = _os_open(path, os.O_WRONLY | (0 if length else os.O_TRUNC))
    try:
        os.ftruncate(descriptor, length)
    finally:
        os.close(descriptor)


def _unlink(path: Any, *, dir_fd: int | None = None) -> None:
    with errors_about(path):
        changes.remove(path, dir_fd, folder=False)


def _rmdir(path: Any, *, dir_fd: int | None = None) -> None:
    with errors_about(path):
        changes.remove(path, dir_fd, folder=True)


def _rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
    with errors_about(src, dst):
        changes.rename(src, src_dir_fd, dst, dst_dir_fd)


def _symlink(src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
    with errors_about(src, dst), changes.creating(dst, dir_fd, "write") as target:
        real.symlink(src, target)
        table.commit()  # a cached folder may now lead elsewhere


def _link(
    src: Any,
    dst: Any,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
    follow_symlinks: bool = True,
) -> None:
    # Before Python 3.14, Linux follows a link only when a descriptor is given too.
    plain = sys.platform == "linux" and sys.version_info < (3, 14) and src_dir_fd is dst_dir_fd is None
    with errors_about(src, dst):
        changes.link(src, src_dir_fd, dst, dst_dir_fd, follow_symlinks and not plain)
