"""Run as a program: starts one copy of a script for each rank, and exits when all have ended or one has failed."""

import json
import os
import subprocess
import sys
import time


def main(variable: str, commands: list[list[str]]) -> int:
    ranks = []
    for rank, command in enumerate(commands):
        quiet = subprocess.DEVNULL if rank else None
        # As torchrun does: otherwise each rank would start a thread for every core.
        environment = {"OMP_NUM_THREADS": "1", **os.environ, variable: str(rank)}
        ranks.append(subprocess.Popen(command, env=environment, stdin=quiet, stdout=quiet))
    while True:
        statuses = [process.poll() for process in ranks]
        # The launcher ends whichever are left.
        if any(statuses) or None not in statuses:
            status = next(filter(None, statuses), 0)
            return status if status >= 0 else 128 - status
        time.sleep(0.02)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], json.loads(sys.argv[2])))
    except KeyboardInterrupt:
        # The ranks got the signal too, and need a moment to save what they saw.
        time.sleep(2)
