"""What the write guard diverted, and what it let through for the launcher to clear away."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass

LOG_NAME = "writes.jsonl"

ACTIONS = ("write", "remove", "rename", "mkdir", "change")
# Log entries that are not diverted writes.
TEMPORARY = "temporary"  # real, and not meant to outlive the run
KEPT = "kept"  # a download that has finished, so no longer temporary
UNLISTED = "unlisted"  # made by tempfile inside the scratch folder


@dataclass(frozen=True)
class DivertedWrite:
    path: str  # absolute, where the script meant it to go
    action: str  # one of ACTIONS
    existed: bool  # a real file was protected


def log_entry(action: str, path: str, existed: bool = False) -> bytes:
    """One entry of the log. The newline comes first, so that a torn entry cannot spoil the next."""
    return b"\n" + json.dumps([action, path, existed]).encode()


def read_diverted(scratch: str) -> list[DivertedWrite]:
    """One entry a path, in order of first use, with the first action that was more than a "change"."""
    found: dict[str, DivertedWrite] = {}
    unlisted: set[str] = set()
    for action, path, existed in _entries(scratch):
        if action == UNLISTED:
            unlisted.add(path)
        elif action in ACTIONS and not is_inside(path, unlisted):
            earlier = found.get(path)
            if earlier is not None:
                existed = existed or earlier.existed
                action = action if earlier.action == "change" else earlier.action
            found[path] = DivertedWrite(path, action, existed)
    return list(found.values())


def read_temporary(scratch: str) -> list[str]:
    """Real files and folders that the run left behind: tempfile's, and unfinished downloads."""
    paths: dict[str, None] = {}
    for action, path, _ in _entries(scratch):
        if action == TEMPORARY:
            paths[path] = None
        elif action == KEPT:
            paths.pop(path, None)
    return [path for path in paths if os.path.lexists(path)]


def is_inside(path: str, roots: set[str]) -> bool:
    """Whether an absolute path is one of `roots` or lies below one."""
    while path and path not in roots:
        path = path.rpartition("/")[0]
    return bool(path)


def _entries(scratch: str) -> Iterator[tuple[str, str, bool]]:
    try:
        with open(os.path.join(scratch, LOG_NAME), "rb") as log:
            lines = log.readlines()
    except OSError:
        return
    for line in lines:
        try:
            action, path, existed = json.loads(line)
        except (ValueError, TypeError):
            continue
        yield action, path, existed
