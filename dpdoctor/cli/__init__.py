"""Defines the command line, with one file for each command. The work is done in `commands` and `reports`."""

import contextlib
import os
import select
import sys

from dpdoctor.commands.interruption import interruptible
from dpdoctor.errors import ExitCode

__all__ = ["main"]


def main() -> None:
    _open_closed_streams()
    try:
        sys.exit(interruptible(_run))
    except KeyboardInterrupt:
        # Neither this nor a last flush may wait on a pipe that nobody reads.
        with contextlib.suppress(OSError):
            if select.select([], [2], [], 0)[1]:
                os.write(2, b"dpdoctor: interrupted\n")
        os._exit(ExitCode.INTERRUPTED)


def _run() -> int:
    # Imported late, so that signals are caught while the libraries load.
    from dpdoctor.cli.app import run

    return run()


def _open_closed_streams() -> None:
    """Reopen closed streams. After `>&-`, the next file opened would get the stream's number, also in the script."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))
