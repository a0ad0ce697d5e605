"""Finds the strongest tier of the write guard that works here, and starts commands under it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from dpdoctor.errors import BadInput
from dpdoctor.launch import scratch
from dpdoctor.record.exchange import Exchange, Settings
from dpdoctor.record.writes import SHARED_MEMORY, Confinement, GuardTier, compiler_caches, is_inside

TIER_VARIABLE = "DPDOCTOR_GUARD"

_TIERS: tuple[GuardTier, ...] = get_args(GuardTier)
# A network file system that does not answer would hold the trial for ever.
_TRIAL_SECONDS = 30


def set_up(settings: Settings) -> None:
    """Fill in the strongest tier that works here, and what it needs."""
    asked = os.environ.get(TIER_VARIABLE) or _TIERS[0]
    if asked not in _TIERS:
        raise BadInput(f"{TIER_VARIABLE}={asked} is not a tier of the write guard.", f"Give {', '.join(_TIERS)}.")
    caches = compiler_caches().items()
    settings.compiler_caches = {name: path for name, path in caches if os.path.isdir(path) and not os.path.islink(path)}
    if settings.backend == "cuda":
        _load_cuda_driver()
    settings.guard, settings.guard_reason = "python", "this is not Linux"
    if sys.platform == "linux":
        settings.guard_reason = f"{TIER_VARIABLE} is {asked}"
        for tier in _TIERS[_TIERS.index(asked) : -1]:
            if not (problem := why_not(tier, settings)):
                settings.guard = tier
                return
            settings.guard_reason = problem


def announcement(settings: Settings) -> str:
    """Say what a tier below the copy-on-write view does not do."""
    if settings.guard == "landlock":
        return (
            f"the write guard diverts Python's writes and has Landlock refuse others, because {settings.guard_reason}. "
            f"Commands and native libraries can still change modes, times and the files in {SHARED_MEMORY}"
        )
    return (
        f"the write guard is not enforced, because {settings.guard_reason}. It diverts Python's writes; shell commands "
        "and most native libraries can change your real files"
    )


def why_not(tier: GuardTier, settings: Settings) -> str:
    """Return why a tier does not work, or nothing if it does."""
    if tier == "landlock" and is_inside(os.getcwd(), {SHARED_MEMORY}):
        return f"Landlock has to leave {SHARED_MEMORY} open"
    trial = dataclasses.replace(settings, guard=tier)
    with scratch.run_folder(trial) as exchange, confined([[]], trial, exchange) as (command,):
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_TRIAL_SECONDS)
        except subprocess.TimeoutExpired:
            return "a file system does not answer"
    last_line = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return f"{tier} is not available ({last_line})" if done.returncode else ""


@contextlib.contextmanager
def confined(commands: Sequence[list[str]], settings: Settings, exchange: Exchange) -> Iterator[list[list[str]]]:
    """Yield commands that run each rank's command under the write guard."""
    if (tier := settings.guard) is None:
        yield list(commands)
        return
    enter = [sys.executable, "-I", "-S", "-B", str(Path(__file__).with_name("enter.py"))]
    has_shared_memory = tier == "overlay" and os.access(SHARED_MEMORY, os.W_OK)
    with scratch.temporary_folder(SHARED_MEMORY) if has_shared_memory else contextlib.nullcontext("") as shared_memory:
        with scratch.explained("Cannot make a scratch folder"):
            confinements = [
                _confinement(tier, settings.compiler_caches, exchange, rank, shared_memory)
                for rank in range(len(commands))
            ]
        yield [[*enter, json.dumps(c), *command] for c, command in zip(confinements, commands, strict=True)]


def _confinement(
    tier: GuardTier, caches: dict[str, str], exchange: Exchange, rank: int, shared_memory: str
) -> Confinement:
    writable = [exchange.tracker_files, exchange.scratch(rank), *caches.values()]
    if tier == "overlay":
        return Confinement(tier, exchange.scratch(rank), writable, shared_memory, {})
    # Native code needs a temp folder that it may write to, and the script expects the files of the real one there.
    temp = exchange.temp_folder(rank)
    os.mkdir(temp)
    with contextlib.suppress(PermissionError):
        for entry in os.scandir(tempfile.gettempdir()):
            if not entry.name.startswith(scratch.PREFIX):
                os.symlink(entry.path, os.path.join(temp, entry.name))
    # A cache that the user placed may share its folder with other things, so it is not opened.
    environment = {
        name: caches[name] if name in caches and name not in os.environ else f"{exchange.scratch(rank)}/{name}"
        for name in compiler_caches()
    }
    return Confinement(tier, exchange.scratch(rank), [*writable, temp], "", {**environment, "TMPDIR": temp})


def _load_cuda_driver() -> None:
    """Create the device that CUDA creates on first use, through a setuid program which cannot run under the guard."""
    if not os.path.exists("/dev/nvidia-uvm") and (program := shutil.which("nvidia-modprobe")):
        subprocess.run([program, "-u", "-c=0"], capture_output=True)
