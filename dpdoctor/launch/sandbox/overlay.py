"""Gives this process a copy-on-write view of the whole file system.

The view starts as a read-only copy of every mount, so whatever is missed cannot be written. Overlays are then mounted
over it, and keep the changes in the scratch folder.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import stat
from collections.abc import Sequence

from dpdoctor.launch.sandbox import mounts, paths
from dpdoctor.launch.sandbox.copies import copy_paths, foreign_paths, small_tree
from dpdoctor.record.writes import LAYERS_NAME, SHARED_MEMORY, is_inside, is_kernels


def enter(scratch: str, writable: Sequence[str], shared_memory: str, arguments: Sequence[str]) -> None:
    """Move this process into the view.

    The `writable` folders stay real, and `shared_memory` takes the place of /dev/shm. `arguments` are the script's.
    """
    cwd = os.getcwd()
    searched = [cwd, *paths.from_arguments(arguments)]
    # Looking at them also makes an automounter mount them while it still can.
    named = [*searched, *paths.from_environment()]
    is_real_root = os.geteuid() == 0 and _maps_every_user()
    foreign = set() if is_real_root else foreign_paths(searched, named)
    sockets = paths.sockets()
    if any("nvidia-mps" in path for path in sockets) or "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        raise OSError(errno.ENOTSUP, "CUDA's Multi-Process Service needs the real /dev/shm")
    mounts.unshare()

    view = _View(scratch, foreign, is_real_root)
    view.cover("/")
    if shared_memory:
        view.replace_shared_memory(shared_memory)
    if not view.layers or (os.access(cwd, os.W_OK) and not os.access(view.root + cwd, os.W_OK)):
        raise OSError(errno.EROFS, view.problem)
    view.show_read_only(os.path.dirname(scratch))
    for folder in writable:
        mounts.bind(folder, view.root + folder, recursive=False)
    # Through an overlay, a socket or a pipe does not lead to the process at its other end.
    for path in [*sockets, *paths.pipes(arguments)]:
        view.show_read_only(path)
    with open(os.path.join(scratch, LAYERS_NAME), "w") as file:
        json.dump(view.layers, file)
    mounts.change_root(view.root)
    os.chdir(cwd)


class _View:
    def __init__(self, scratch: str, foreign: set[str], is_real_root: bool) -> None:
        # For each overlaid folder, the folder that holds its changes.
        self.layers: dict[str, str] = {}
        self.problem = "the working folder cannot be overlaid"
        self._scratch, self._foreign, self._is_real_root = scratch, foreign, is_real_root
        self._count = 0
        if os.path.isdir(SHARED_MEMORY) and not os.path.ismount(SHARED_MEMORY):
            mounts.bind(SHARED_MEMORY, SHARED_MEMORY)
        self._mounts = mounts.mount_points()
        self._read_only, self.root, self._copies = (self._new_folder(scratch) for _ in range(3))
        mounts.bind("/", self._read_only)
        for path in self._mounts:
            if not is_kernels(path):
                mounts.make_read_only(self._read_only + path)
        mounts.bind(self._read_only, self.root)
        # One lower layer may not lie inside another, so the copies need a file system of their own.
        mounts.mount("tmpfs", self._copies, "mode=700")

    def cover(self, path: str) -> None:
        """Overlay all that can be overlaid at and beneath a path, which the view shows read-only."""
        if is_kernels(path) or not os.path.isdir(path):
            return
        inner = mounts.outermost(mounts.beneath(path, self._mounts))
        try:
            if inner and not self._is_real_root:
                # A user namespace may not overlay a folder that has mounts beneath it.
                inner = self._overlay_entries(path, inner)
            elif not os.statvfs(path).f_flag & os.ST_RDONLY:
                copies = self._new_folder(self._copies)
                copy_paths(path, mounts.beneath(path, self._foreign), copies)
                self._mount(path, [copies, path], inner)
        except OSError as error:
            if is_inside(os.getcwd(), {path}) or path == "/":
                self.problem = f"{path} cannot be overlaid ({error.strerror})"
        for inside in inner:
            self.cover(inside)

    def _overlay_entries(self, folder: str, inner: list[str]) -> list[str]:
        """Overlay a copy of a folder's own entries, and return the entries that are still to be overlaid."""
        if not os.access(folder, os.R_OK):
            known = mounts.beneath(folder, [*inner, *self._foreign])
            return sorted({os.path.join(folder, os.path.relpath(path, folder).partition("/")[0]) for path in known})
        entries = [os.path.join(folder, name) for name in os.listdir(folder)]
        left = [path for path in entries if os.path.isdir(path) and not os.path.islink(path)]
        if not os.access(folder, os.W_OK):
            return left
        # A folder that is copied whole is no mount point, so the script can remove or rename it.
        for path in list(left) if is_inside(folder, {os.getcwd()}) else ():
            has_mounts = path in self._mounts or mounts.beneath(path, self._mounts)
            if not has_mounts and os.access(path, os.R_OK) and (tree := small_tree(path)) is not None:
                left.remove(path)
                entries += tree
        copies = self._new_folder(self._copies)
        not_copied = set(entries) - copy_paths(folder, entries, copies)
        for path in not_copied:
            os.mknod(os.path.join(copies, os.path.relpath(path, folder)))
        self._mount(folder, [copies], [*left, *not_copied])
        return left

    def _mount(self, folder: str, lowers: list[str], shown_again: list[str]) -> None:
        """Mount an overlay on a folder of the view, and show the real paths `shown_again` in it read-only."""
        upper, work = self._new_folder(self._scratch), self._new_folder(self._scratch)
        os.chmod(upper, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)
        # By descriptor, since a comma or a colon in a path would end the option.
        descriptors = [os.open(path, os.O_PATH) for path in (upper, work, *lowers)]
        try:
            upper_name, work_name, *lower_names = (f"/proc/self/fd/{number}" for number in descriptors)
            layers = f"lowerdir={':'.join(lower_names)},upperdir={upper_name},workdir={work_name}"
            features = "redirect_dir=on" if self._is_real_root else "userxattr"
            mounts.mount("overlay", self.root + folder, f"{layers},index=off,metacopy=off,volatile,{features}")
        finally:
            for number in descriptors:
                os.close(number)
        self.layers[folder] = upper
        for path in shown_again:
            self.show_read_only(path)

    def _new_folder(self, parent: str) -> str:
        self._count += 1
        os.mkdir(path := os.path.join(parent, str(self._count)))
        return path

    def show_read_only(self, path: str) -> None:
        """Show a real path in the view, with the mounts beneath it. The kernel's own folders stay writable."""
        # It may have gone since, be out of reach, or be a dead mount.
        with contextlib.suppress(OSError):
            mounts.bind(self._read_only + path, self.root + path)

    def replace_shared_memory(self, replacement: str) -> None:
        """Show the entries of /dev/shm in a new folder of that file system, which all of the run's ranks share."""
        mounts.bind(replacement, self.root + SHARED_MEMORY)
        for entry in os.scandir(SHARED_MEMORY):
            if entry.path == replacement:
                continue
            # Another rank may have been first.
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                if entry.is_symlink():
                    os.symlink(os.readlink(entry.path), self.root + entry.path)
                else:
                    (os.mkdir if entry.is_dir() else os.mknod)(self.root + entry.path)
            if not entry.is_symlink():
                self.show_read_only(entry.path)
                self.cover(entry.path)


def _maps_every_user() -> bool:
    with open("/proc/self/uid_map") as ranges:
        return ranges.read().split() == ["0", "0", "4294967295"]
