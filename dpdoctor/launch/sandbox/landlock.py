"""Forbids this process and its descendants to write anywhere but in the given folders."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable

from dpdoctor.launch.sandbox.libc import call

# These numbers are the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = _PATH_BENEATH = 1
_SET_NO_NEW_PRIVS = 38

_WRITE_FILE = 1 << 1
# Removing files and folders, and making each of the seven types of file.
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 13))
_REFER = 1 << 13
_TRUNCATE = 1 << 14


def restrict(writable: Iterable[str]) -> None:
    """Refuse every write from now on, except to the `writable` files and beneath the `writable` folders."""
    version = call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    for_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    for_folders = for_files | _CHANGE_FOLDER | (_REFER if version >= 2 else 0)
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("=Q", for_folders), 8, 0)
    for path in writable:
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", for_folders if os.path.isdir(path) else for_files, descriptor)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        os.close(descriptor)
    call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
