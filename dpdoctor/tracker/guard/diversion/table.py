"""The state that the processes of a run share: a journal in the scratch folder, replayed in memory.

A path with an entry is looked up in the mirror, a tree in the scratch folder that repeats absolute paths.
It counts as removed if the mirror has nothing there. An entry can name a real path instead, which is how
a real file or folder is renamed without being copied. What lies below an entry follows it.
"""

from __future__ import annotations

import errno
import fcntl
import json
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

from dpdoctor.record import writes
from dpdoctor.tracker.guard import faults
from dpdoctor.tracker.guard.diversion import real

IN_MIRROR = "mirror"
DROP = "drop"

# A path, and either one of the words above or the real path that stands in for it.
Update = tuple[str, str]

# The journal starts with the length of its complete records. Every process maps that number, so a
# read learns that nothing has changed without a system call.
_HEADER = 8


class Table:
    def __init__(self) -> None:
        self.scratch = ""
        self.mirror = ""
        self.entries: dict[str, dict[str, str]] = {}  # folder -> name -> IN_MIRROR or a real path
        self.moved: dict[str, str] = {}  # real path -> where the script sees it
        self.folders: dict[str, Any] = {}  # the view's cache, replaced at every update
        self.version = 0
        self._lock = RLock()
        self._held = False

    def attach(self, scratch: str) -> None:
        self.scratch = scratch
        self.mirror = f"{scratch}/{writes.MIRROR_NAME}"
        self._journal = f"{scratch}/journal"
        real.make_parents(self._journal)
        os.close(real.open(self._journal, os.O_RDWR | os.O_CREAT, 0o600))
        with self._journal_file() as journal:
            fcntl.flock(journal, fcntl.LOCK_EX)
            if os.fstat(journal).st_size < _HEADER:
                # Written, not truncated: on a full disk, a mapped hole is a SIGBUS.
                os.pwrite(journal, bytes(_HEADER), 0)
            self._length = memoryview(mmap.mmap(journal, _HEADER)).cast("Q")
            fcntl.flock(journal, fcntl.LOCK_UN)
        os.register_at_fork(after_in_child=self._reset_lock)

    def in_use(self) -> bool:
        """Read the other processes' updates, and return whether the view differs from the real disk."""
        if self._length[0] != self.version:
            self._catch_up()
        return bool(self.entries)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out. A signal handler or a finalizer may enter again."""
        with self._lock:
            if self._held:
                yield
                return
            with self._journal_file() as journal:
                try:
                    self._held = True
                    fcntl.flock(journal, fcntl.LOCK_EX)
                    self.in_use()
                    yield
                finally:
                    # Closing would not be enough: a child forked meanwhile shares the descriptor.
                    fcntl.flock(journal, fcntl.LOCK_UN)
                    self._held = False

    def commit(self, *updates: Update) -> None:
        """Publish updates, all or none. Even an empty commit clears every process's cache."""
        record = json.dumps(updates).encode() + b"\n"
        with self.locked(), self._journal_file() as journal:
            if os.pwrite(journal, record, _HEADER + self._length[0]) != len(record):
                raise real.error(errno.ENOSPC)
            self._length[0] += len(record)
            self._catch_up()

    def below(self, folder: str) -> list[Update]:
        """Return every entry inside a folder, at any depth."""
        return [
            (f"{parent}/{name}", value)
            for parent, names in list(self.entries.items())
            if parent == folder or parent.startswith(folder + "/")
            for name, value in names.items()
        ]

    @faults.checked()
    def _catch_up(self) -> None:
        with self._lock, self._journal_file() as journal:
            start, end = self.version, self._length[0]
            for record in os.pread(journal, end - start, _HEADER + start).splitlines():
                for path, value in json.loads(record):
                    self._apply(path, value)
            self.folders = {}
            self.version = end

    def _apply(self, path: str, value: str) -> None:
        folder, name = os.path.split(path)
        names = self.entries.setdefault(folder, {})
        if self.moved.get(names.get(name, "")) == path:
            del self.moved[names[name]]
        if value == DROP:
            names.pop(name, None)
        else:
            names[name] = value
            if value != IN_MIRROR:
                self.moved[value] = path

    @contextmanager
    def _journal_file(self) -> Iterator[int]:
        # Opened for each use, since a script may close descriptors that it does not know.
        journal = real.open(self._journal, os.O_RDWR)
        try:
            yield journal
        finally:
            os.close(journal)

    def _reset_lock(self) -> None:
        self._lock = RLock()
        self._held = False


table = Table()
