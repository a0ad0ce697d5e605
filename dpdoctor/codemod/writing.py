"""Puts patched files in place: all of them or none."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from dpdoctor.codemod.project import Project
from dpdoctor.errors import BadInput, DpdoctorError

_UNTOUCHED = "No file was changed."


def write(project: Project, patched: Mapping[str, bytes]) -> None:
    drafts: dict[str, str] = {}
    # The old contents wait in drafts too, so that going back needs no free space.
    spares: dict[str, str] = {}
    done: list[str] = []
    try:
        for path, content in patched.items():
            _draft(path, project.to_save(path, content), drafts)
            if path in project.on_disk:
                _draft(path, project.on_disk[path], spares)
        for path in patched:
            _check(path, project)
        for path, draft in drafts.items():
            done.append(path)
            os.replace(draft, path)
    except BaseException as error:
        for replaced in done:
            with contextlib.suppress(OSError):
                os.replace(spares[replaced], replaced) if replaced in spares else os.remove(replaced)
        if isinstance(error, OSError):
            raise DpdoctorError(f"Cannot write {os.path.relpath(path)}: {error.strerror}.", _UNTOUCHED) from None
        raise
    finally:
        for draft in (*drafts.values(), *spares.values()):
            with contextlib.suppress(OSError):
                os.remove(draft)


def _check(path: str, project: Project) -> None:
    name = os.path.relpath(path)
    if path not in project.on_disk:
        if os.path.lexists(path):
            raise BadInput(f"The patch adds {name}, which exists now.", f"{_UNTOUCHED} Run the command again.")
        return
    if path in project.stale or Path(path).read_bytes() != project.on_disk[path]:
        raise BadInput(f"{name} has changed since it was run.", f"{_UNTOUCHED} Run the command again.")
    check_writable(path)


def check_writable(path: str) -> None:
    if not os.access(path, os.W_OK) or not os.stat(path).st_mode & 0o222:
        raise BadInput(f"Cannot write {os.path.relpath(path)}: it is read-only.", _UNTOUCHED)


def _draft(path: str, content: bytes, drafts: dict[str, str]) -> None:
    descriptor, drafts[path] = tempfile.mkstemp(".part", ".dpdoctor-", os.path.dirname(path))
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(descriptor)
    if not os.path.exists(path):
        # A new file can be read by whoever can read its folder.
        os.chmod(drafts[path], os.stat(os.path.dirname(path)).st_mode & 0o644)
        return
    shutil.copymode(path, drafts[path])
    if hasattr(os, "chown"):
        status = os.stat(path)
        with contextlib.suppress(PermissionError):
            os.chown(drafts[path], status.st_uid, status.st_gid)
