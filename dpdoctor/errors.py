"""Defines the exit codes, and the errors that carry them to the command line."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterable
from enum import IntEnum


class ExitCode(IntEnum):
    DONE = 0
    GATE_FAILED = 1
    BAD_INPUT = 2
    SCRIPT_FAILED = 3
    NOT_MEASURED = 4
    INTERRUPTED = 130


_BY_SEVERITY = (
    ExitCode.INTERRUPTED,
    ExitCode.BAD_INPUT,
    ExitCode.SCRIPT_FAILED,
    ExitCode.NOT_MEASURED,
    ExitCode.GATE_FAILED,
    ExitCode.DONE,
)


def most_severe(codes: Iterable[ExitCode]) -> ExitCode:
    return min(codes, key=_BY_SEVERITY.index, default=ExitCode.DONE)


class DpdoctorError(Exception):
    """A failure that is shown as a cause and advice, never as a traceback."""

    exit_code = ExitCode.NOT_MEASURED

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(f"{cause} {way_out}".strip())
        self.cause = cause
        self.way_out = way_out


class BadInput(DpdoctorError):
    exit_code = ExitCode.BAD_INPUT


def is_debugging() -> bool:
    return bool(os.environ.get("DPDOCTOR_DEBUG"))


def print_if_debugging(error: BaseException) -> None:
    """Print the traceback of an error that is otherwise only named in a message."""
    if is_debugging():
        # The script may have closed the stream, or the write guard may be too broken to read source lines.
        with contextlib.suppress(Exception):
            traceback.print_exception(error, file=sys.__stderr__)
