"""Runs a part of a calibration in its own process, with a time limit on each of its results."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

COMMAND = [sys.executable, "-m", "dpdoctor.calibration"]


class ProbeHung(Exception):
    pass


class ProbeFailed(Exception):
    """Its text is the last line that the process wrote."""


@contextlib.contextmanager
def probing(part: str, *arguments: object) -> Iterator[Callable[[float], dict[str, Any] | None]]:
    """Yield a function that waits so many seconds for the next result, and returns None after the last."""
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    # From the package's parent, so that no file in the user's folder can stand in for a module.
    folder = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            [*COMMAND, part, *map(json.dumps, arguments)],
            cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, text=True, errors="replace",
        )  # fmt: skip

        def read() -> None:
            assert process.stdout is not None
            with process.stdout:
                # NCCL logs to the same stream.
                for line in (line for line in process.stdout if line.startswith('{"result"')):
                    lines.put(line)
            process.wait()
            lines.put(None)

        def next_result(seconds: float) -> dict[str, Any] | None:
            try:
                line = lines.get(timeout=seconds)
            except queue.Empty:
                raise ProbeHung from None
            if line is None and process.returncode:
                errors.seek(0)
                said = [text.strip() for text in errors if text.strip()]
                named = [text for text in said if "Error" in text.partition(":")[0]]
                raise ProbeFailed((named or said or [f"The process ended with code {process.returncode}."])[-1])
            return None if line is None else dict(json.loads(line)["result"])

        threading.Thread(target=read, daemon=True).start()
        try:
            yield next_result
        finally:
            # It is not waited for, since a process that hangs in the driver may never end.
            process.kill()
