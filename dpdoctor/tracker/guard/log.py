"""Adds to the log that the launcher reads after the run."""

from __future__ import annotations

import os
import posix

from dpdoctor.record import writes
from dpdoctor.tracker.guard import faults

scratch = ""


@faults.checked()
def add(action: str, path: str = "", detail: object = False) -> None:
    # Not `os.open`, which may be diverted.
    log = posix.open(f"{scratch}/{writes.LOG_NAME}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(log, writes.log_entry(action, path, detail))
    finally:
        os.close(log)
