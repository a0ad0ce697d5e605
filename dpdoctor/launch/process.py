"""Starts a command with the tracker in it, and connects its standard streams."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Literal

from dpdoctor.errors import BadInput

Output = Literal["inherit", "stderr", "discard"]

_SET_PARENT_DEATH_SIGNAL = 1
_LAST_BYTES = 2000


def start(command: list[str], variables: Mapping[str, str], output: Output) -> subprocess.Popen[bytes]:
    boot = str(Path(__file__).with_name("boot"))
    search_path = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    hidden = output == "discard"
    try:
        with _repeatable_input() if hidden else contextlib.nullcontext() as stdin:
            return subprocess.Popen(
                command,
                env={**os.environ, **variables, "PYTHONPATH": search_path},
                stdin=stdin,
                stdout={"inherit": None, "stderr": 2, "discard": subprocess.DEVNULL}[output],
                stderr=subprocess.PIPE if hidden else None,
                preexec_fn=_kill_with_parent(),
            )
    except OSError as error:
        raise BadInput(f"Cannot start {command[0]}: {error.strerror}.") from None


def has_repeatable_input() -> bool:
    """Return whether standard input is a file, which each run can read again. A pipe or a terminal is not."""
    return os.path.isfile("/dev/stdin") and os.access("/dev/stdin", os.R_OK)


def is_fed_by_a_pipe(command: list[str]) -> bool:
    """Return whether an argument names a pipe, or data waits in one on standard input. Ask before the command runs."""
    # Not on Windows, where this module is loaded too.
    import fcntl
    import termios

    with contextlib.suppress(OSError):
        if not has_repeatable_input() and not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
            return True
    paths = (word.rpartition("=")[2] for word in command)
    return any(os.path.exists(path) and Path(path).is_fifo() for path in paths)


def _repeatable_input() -> IO[bytes]:
    file = open("/dev/stdin" if has_repeatable_input() else os.devnull, "rb", buffering=0)  # noqa: SIM115
    file.seek(0)
    return file


def _kill_with_parent() -> Callable[[], None] | None:
    """Return a `preexec_fn` that kills the script if dpdoctor is killed, so that it does not train on unwatched."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


class StderrTail:
    """Drains a hidden standard error and keeps only its end, so that heavy output fills neither disk nor memory."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        self._end = b""
        self._thread = threading.Thread(target=self._drain, args=[pipe], daemon=True)
        self._thread.start()

    def line(self) -> str:
        # Not for ever: a process that we may not kill can hold the pipe open.
        self._thread.join(timeout=2)
        return self._end.decode(errors="replace").strip().rpartition("\n")[2]

    def _drain(self, pipe: IO[bytes] | None) -> None:
        if pipe is not None:
            with pipe:
                while chunk := os.read(pipe.fileno(), 1 << 16):
                    self._end = (self._end + chunk)[-_LAST_BYTES:]
