"""Runs commands, and measures what each costs with all the processes that it starts. Needs Linux."""

import contextlib
import ctypes
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
from rows import Figure

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = Path(__file__).resolve().with_name("scripts")
DPDOCTOR = (sys.executable, "-m", "dpdoctor")

Command = Sequence[object]

_SET_CHILD_SUBREAPER = 36
_SAMPLE_SECONDS = 0.1


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    # The peak of the processes' resident sizes, added up.
    host_bytes: float


def cost_of(command: Command) -> Cost:
    words = [str(word) for word in command]
    # Ranks can outlive their parent. As our own children, their CPU time still reaches us.
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    ended = threading.Event()
    with tempfile.TemporaryFile() as output, ThreadPoolExecutor(1) as sampler:
        before, started = os.times(), time.perf_counter()
        process = subprocess.Popen(words, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        memory = sampler.submit(_peak_resident_bytes, psutil.Process(process.pid), ended)
        try:
            status = process.wait()
        finally:
            ended.set()
        wall = time.perf_counter() - started
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        after = os.times()
        if status:
            output.seek(0)
            sys.exit(f"{shlex.join(words)} exited with {status}:\n{output.read().decode(errors='replace')[-2000:]}")
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    shown = shlex.join(os.path.basename(word) for word in words)
    print(f"  {wall:6.1f} s, {cpu:6.1f} s of CPU  {shown}", file=sys.stderr)
    return Cost(wall, cpu, memory.result())


def _peak_resident_bytes(root: psutil.Process, ended: threading.Event) -> int:
    peak = 0
    while not ended.wait(_SAMPLE_SECONDS):
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(process.memory_info().rss for process in [root, *root.children(recursive=True)]))
    return peak


def side_by_side(repeats: int, *commands: Command) -> list[Cost]:
    """Each command's median cost. They take turns, so that a change in the machine's load meets them all."""
    rounds = [[cost_of(command) for command in commands] for _ in range(repeats)]
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True)]


def time_ratio(what: str, cost: Cost, base: Cost, goal: float | None) -> Figure:
    return Figure(what, cost.wall_seconds / base.wall_seconds, goal, cpu_ratio=cost.cpu_seconds / base.cpu_seconds)
