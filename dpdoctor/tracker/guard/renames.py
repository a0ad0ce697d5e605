"""Renames and links by copying, where the copy-on-write view alone stands in the way.

Overlayfs renames no real folder for a user who is not root, and one real file system may lie under several overlays.
Both give the error of a move between file systems. `mv` and `shutil.move` then copy; `os.rename` does not.
"""

from __future__ import annotations

import errno
import os
from typing import Any

from dpdoctor.tracker.guard.wrapping import Builtin, Function, errors_about


def install() -> None:
    for name in ("rename", "replace", "link"):
        original = getattr(os, name)
        stand_in = Builtin("os", original, _copying(original, keeps_source=name == "link"))
        for supported in (os.supports_dir_fd, os.supports_follow_symlinks):
            supported.update([stand_in] if original in supported else [])
        setattr(os, name, stand_in)


def _copying(function: Function, keeps_source: bool) -> Function:
    def call(src: Any, dst: Any, **kwargs: Any) -> None:
        try:
            function(src, dst, **kwargs)
            return
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EOVERFLOW):
                raise
        import shutil
        import tempfile

        source, target = _full_path(src, kwargs.get("src_dir_fd")), _full_path(dst, kwargs.get("dst_dir_fd"))
        is_folder = os.path.isdir(source) and not os.path.islink(source)
        # The copy is made beside the target, so that the last step is the real function, with its errors.
        with errors_about(src, dst), tempfile.TemporaryDirectory(dir=os.path.dirname(target) or ".") as folder:
            if is_folder:
                shutil.copytree(source, f"{folder}/copy", symlinks=True)
            else:
                shutil.copy2(source, f"{folder}/copy", follow_symlinks=False)
            function(f"{folder}/copy", target)
        if not keeps_source:
            (shutil.rmtree if is_folder else os.remove)(source)

    return call


def _full_path(path: Any, dir_fd: int | None) -> str:
    text = os.fsdecode(path).rstrip("/")
    return text if dir_fd is None else os.path.join(os.readlink(f"/proc/self/fd/{dir_fd}"), text)
