"""Keeps track of every process that a run starts, so that none is left behind."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterable

import psutil

from dpdoctor.record.exchange import FOLDER_VARIABLE

_GRACE_SECONDS = 2.0


class ProcessTree:
    """Finds a run's processes one by one. The script stays in our process group so that it can read the terminal."""

    def __init__(self, root: int, folder: str) -> None:
        self._folder = folder
        self._members: dict[int, psutil.Process] = {}
        with contextlib.suppress(psutil.Error):
            self._members[root] = psutil.Process(root)
        self._root = self._members.get(root)

    def update(self) -> set[int]:
        with contextlib.suppress(psutil.Error):
            for child in self._root.children(recursive=True) if self._root else ():
                self._members.setdefault(child.pid, child)
        return set(self._members)

    def is_alive(self, pid: int) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    def interrupt(self, also: Iterable[int]) -> None:
        """Send SIGINT to the processes that Ctrl-C at a terminal would reach, and to those in `also`."""
        named = set(also)
        for process in self._all_processes():
            with contextlib.suppress(psutil.Error, OSError):
                if process.pid in named or process == self._root or os.getpgid(process.pid) == os.getpgrp():
                    process.send_signal(signal.SIGINT)

    def end(self) -> None:
        """Kill every process. All are suspended first, so that none reports another's death or starts a new one."""
        frozen: set[psutil.Process] = set()
        trackers: set[psutil.Process] = set()
        while found := self._all_processes() - frozen - trackers:
            for process in sorted(found, key=lambda process: process.pid):
                with contextlib.suppress(psutil.Error):
                    if "multiprocessing.resource_tracker" in " ".join(process.cmdline()):
                        trackers.add(process)
                        continue
                    process.suspend()
                frozen.add(process)
        _kill(frozen)
        self._wait_for(frozen)
        # These remove the semaphores and shared memory of the others, and then exit by themselves.
        self._wait_for(trackers)
        _kill(trackers)

    def _all_processes(self) -> set[psutil.Process]:
        self.update()
        found = {member for member in self._members.values() if member.is_running()}
        # An orphan has left the tree, but still carries the variable.
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(FOLDER_VARIABLE) == self._folder:
                    found.add(process)
        return found

    def _wait_for(self, processes: set[psutil.Process]) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and any(self.is_alive(process.pid) for process in processes):
            time.sleep(0.005)


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
