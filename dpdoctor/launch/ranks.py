"""Starts one copy of a script for each rank, and exits when all have ended or one has failed. It is a program."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time


def main(variable: str, commands: list[list[str]]) -> None:
    ranks: list[subprocess.Popen[bytes]] = []
    for rank, command in enumerate(commands):
        # As torchrun does: otherwise each rank would start a thread for every core.
        environment = {"OMP_NUM_THREADS": "1", **os.environ, variable: str(rank)}
        # Opened anew, so that no rank moves another's place in it.
        with open("/dev/stdin", "rb") as stdin:
            ranks.append(subprocess.Popen(command, env=environment, stdin=stdin))
    while True:
        statuses = [process.poll() for process in ranks]
        # The launcher ends whichever are left.
        if any(statuses) or None not in statuses:
            # A rank that a signal killed comes first: the others failed only because it was gone.
            _exit_with(min(filter(None, statuses), default=0))
        time.sleep(0.02)


def _exit_with(status: int) -> None:
    if status < 0:
        # SIGKILL has no handler to take away.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    main(sys.argv[1], json.loads(sys.argv[2]))
