"""Reads and changes the mounts of this process's namespace."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable

from dpdoctor.launch.sandbox.libc import call
from dpdoctor.record.writes import is_inside

_NEW_MOUNT_NAMESPACE, _NEW_USER_NAMESPACE = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 1 << 5, 1 << 12, 1 << 14, 1 << 18
_DETACH = 2


def unshare() -> None:
    """Move this process to a mount namespace of its own, whose mounts no other process sees."""
    user, group = os.geteuid(), os.getegid()
    # In a user namespace, root would lose the right to read other users' files.
    call("unshare", _NEW_MOUNT_NAMESPACE | (_NEW_USER_NAMESPACE if user else 0))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


def mount_points() -> set[str]:
    with open("/proc/self/mountinfo", "rb") as table:
        escaped = [line.split(b" ")[4] for line in table]
    return {os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), path)) for path in escaped}


def beneath(folder: str, paths: Iterable[str]) -> set[str]:
    """Return the paths that lie strictly beneath a folder."""
    return {path for path in paths if path != folder and path.startswith(os.path.join(folder, ""))}


def outermost(paths: set[str]) -> list[str]:
    """Return the paths that lie beneath none of the others."""
    return sorted(path for path in paths if not is_inside(os.path.dirname(path), paths))


def mount(kind: str, target: str, options: str) -> None:
    call("mount", kind, target, kind, 0, options)


def bind(source: str, target: str, recursive: bool = True) -> None:
    """Show `source` at `target` too. `recursive` takes the mounts beneath it along."""
    call("mount", source, target, None, _BIND | (_RECURSIVE if recursive else 0), None)


def make_read_only(mount_point: str) -> None:
    try:
        # A user namespace may not drop these.
        kept = os.statvfs(mount_point).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        call("mount", None, mount_point, None, _REMOUNT | _BIND | _READ_ONLY | kept, None)
    except OSError as error:
        # A mount that is forbidden, dead or hidden by another is out of the script's reach too.
        if error.errno not in (errno.EACCES, errno.ENOTCONN, errno.ESTALE, errno.ENOENT, errno.ENOTDIR, errno.EINVAL):
            raise


def change_root(root: str) -> None:
    os.chdir(root)
    call("pivot_root", ".", ".")
    call("umount2", ".", _DETACH)
