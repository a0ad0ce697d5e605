"""Queries and restores the terminal that dpdoctor shares with the script, if there is one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


def is_ours() -> bool:
    """Return whether dpdoctor is the terminal's foreground job."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


@contextlib.contextmanager
def modes_restored() -> Iterator[None]:
    """Restore the terminal's modes on exit. A script that is killed at a password prompt would leave echo off."""
    # Imported late, so that `report` works where there is no such module.
    import termios

    modes = termios.tcgetattr(0) if os.isatty(0) and is_ours() else None
    try:
        yield
    finally:
        # Not when our output is piped: a pager at the other end sets modes of its own.
        if modes and os.isatty(1) and is_ours():
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, modes)
