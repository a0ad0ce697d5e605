"""Run as a program: confines itself as one of the write guard's tiers asks, and then becomes the script.

Its arguments are a `Confinement` as JSON, and the command. With no command, it only tries the confinement.
"""

from __future__ import annotations

import json
import os
import signal
import sys

if __name__ == "__main__":
    # It runs isolated, so that the tracker does not start in it.
    sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))

from dpdoctor.errors import ExitCode
from dpdoctor.record.writes import KERNEL_FOLDERS, Confinement

CANNOT_START = "Cannot start"


def main(confinement: Confinement, command: list[str]) -> None:
    # Python changes these as it starts, and an ignored signal would stay ignored in the script.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        _confine(confinement, command)
    except OSError as error:
        if not command:
            sys.exit(error.strerror)
        _give_up(f"The write guard cannot start: {error}. The script did not run.")
    if command:
        try:
            os.execv(command[0], command)
        except OSError as error:
            _give_up(f"{CANNOT_START} {command[0]}: {error.strerror}.")


def _confine(confinement: Confinement, command: list[str]) -> None:
    if confinement.tier == "overlay":
        from dpdoctor.launch.sandbox import overlay

        overlay.enter(confinement.scratch, confinement.writable, confinement.shared_memory, command[1:])
        return
    os.environ.update(confinement.environment)
    if confinement.tier == "landlock":
        from dpdoctor.launch.sandbox import landlock, paths

        # The script may open /dev/stdout, which leads to a file if the user redirected it.
        streams = filter(os.path.isfile, ["/dev/stdout", "/dev/stderr"])
        landlock.restrict([*confinement.writable, *KERNEL_FOLDERS, *streams, *paths.pipes(command)])


def _give_up(reason: str) -> None:
    from dpdoctor.record.exchange import FOLDER_VARIABLE, Exchange

    Exchange(os.environ[FOLDER_VARIABLE]).write_fault(reason)
    sys.exit(ExitCode.NOT_MEASURED)


if __name__ == "__main__":
    main(Confinement(*json.loads(sys.argv[1])), sys.argv[2:])
