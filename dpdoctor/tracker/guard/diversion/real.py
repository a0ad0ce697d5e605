"""The guard's only access to the real disk.

So the guard needs no switch to turn itself off, which a signal handler that saves a checkpoint could find off.
"""

from __future__ import annotations

import errno
import os
import stat as modes
from contextlib import suppress
from os import (
    access,
    chmod,
    getcwd,
    link,
    listdir,
    lstat,
    mkdir,
    open,
    readlink,
    rename,
    rmdir,
    scandir,
    stat,
    statvfs,
    symlink,
    unlink,
    utime,
)

__all__ = [
    "access",
    "getcwd",
    "link",
    "listdir",
    "lstat",
    "mkdir",
    "open",
    "readlink",
    "rmdir",
    "scandir",
    "stat",
    "symlink",
    "unlink",
]

_CHUNK = 1 << 22


def error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def check_writable(path: str) -> None:
    if not access(path, os.W_OK):
        raise error(errno.EROFS if statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES)


def kind(path: str) -> int:
    """Return the file's type (`stat.S_IFDIR` and so on) without following a link, or 0 if there is no file."""
    try:
        return modes.S_IFMT(lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return 0


def make_parents(path: str) -> None:
    parent = os.path.dirname(path)
    if not kind(parent):
        make_parents(parent)
        with suppress(FileExistsError):
            mkdir(parent)


def purge(path: str) -> None:
    """Remove whatever is at `path`."""
    found = kind(path)
    if found == modes.S_IFDIR:
        for name in listdir(path):
            purge(f"{path}/{name}")
        rmdir(path)
    elif found:
        unlink(path)


def move(source: str, target: str) -> None:
    try:
        rename(source, target)
    except OSError as failure:
        if failure.errno != errno.EXDEV:
            raise
        purge(target)
        _copy_tree(source, target)
        purge(source)


def copy(source: str, target: str, contents: bool = True) -> None:
    """Copy a file, a link or a folder without its entries, with its mode and times."""
    status = lstat(source)
    if modes.S_ISLNK(status.st_mode):
        symlink(readlink(source), target)
        return
    if modes.S_ISDIR(status.st_mode):
        mkdir(target)
        return
    writer = open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        if contents and status.st_size:
            _copy_contents(source, writer)
    finally:
        os.close(writer)
    chmod(target, modes.S_IMODE(status.st_mode))
    utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_tree(source: str, target: str) -> None:
    copy(source, target)
    if kind(source) == modes.S_IFDIR:
        for name in listdir(source):
            _copy_tree(f"{source}/{name}", f"{target}/{name}")


def _copy_contents(source: str, writer: int) -> None:
    reader = open(source, os.O_RDONLY)
    try:
        # Shares blocks where the file system can. The loop below finishes what it leaves.
        with suppress(OSError, AttributeError):
            while os.copy_file_range(reader, writer, 1 << 30):
                pass
        while chunk := os.read(reader, _CHUNK):
            while chunk:
                chunk = chunk[os.write(writer, chunk) :]
    finally:
        os.close(reader)
