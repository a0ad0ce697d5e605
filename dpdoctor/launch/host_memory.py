"""Measures how much of the host's memory is free, and how much a run's processes hold."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

import psutil

# A container's limit and its use, under cgroup v2 and v1.
_CGROUP_FILES = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def available(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the bytes that can still be taken, on the machine and within a container's limit."""
    room = [int(psutil.virtual_memory().available)]
    for limit, used in ((cgroup / first, cgroup / second) for first, second in _CGROUP_FILES):
        # The limit reads "max" where there is none.
        with contextlib.suppress(OSError, ValueError):
            stat = dict(line.split() for line in used.with_name("memory.stat").read_text().splitlines())
            cache = int(stat.get("inactive_file", 0)) + int(stat.get("active_file", 0))
            room.append(int(limit.read_text()) - int(used.read_text()) + cache)
    return max(0, min(room))


def hold_more_than(pids: Iterable[int], cap: int) -> bool:
    """Return whether these processes together hold more than `cap` bytes."""
    resident: dict[psutil.Process, int] = {}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            resident[process] = process.memory_info().rss
    # Forked workers share most of their pages. Counting those once is slow, so it is done only when it matters.
    for process in resident if sum(resident.values()) > cap else ():
        with contextlib.suppress(psutil.Error, AttributeError):
            resident[process] = process.memory_full_info().pss
    return sum(resident.values()) > cap


def prefer_to_kill(pid: int) -> None:
    """Have Linux end this process or its children first, should memory run out between two polls."""
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
