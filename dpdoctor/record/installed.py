"""Tells which files an installer put in place, in site-packages or with `pip install --target`."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import PurePath

INSTALLED_FOLDERS = {"site-packages", "dist-packages"}


def is_from_installer(path: str) -> bool:
    """`path` is absolute."""
    file = PurePath(path)
    return not INSTALLED_FOLDERS.isdisjoint(file.parts) or any(
        file.relative_to(folder).as_posix() in _recorded(str(folder)) for folder in file.parents
    )


def installed_on_python_path() -> set[str]:
    """Return the files that were installed into the folders of PYTHONPATH."""
    folders = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    return {os.path.join(folder, file) for folder in folders for file in _recorded(folder)}


@functools.cache
def _recorded(folder: str) -> set[str]:
    """Return the files that the distributions in this folder list as theirs."""
    files: set[str] = set()
    with contextlib.suppress(OSError, ValueError):
        for name in os.listdir(folder):
            if name.endswith(".dist-info") and os.path.isfile(record := os.path.join(folder, name, "RECORD")):
                with open(record, encoding="utf-8") as lines:
                    files.update(line.partition(",")[0] for line in lines)
    return files
