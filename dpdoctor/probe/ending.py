"""Saves the trace however the process ends, and keeps the script's traceback its own."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import re
import socket
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, Literal, NoReturn

from dpdoctor.errors import ExitCode
from dpdoctor.hooks import frames
from dpdoctor.hooks.patch import wrap
from dpdoctor.record.exchange import Exchange, Status
from dpdoctor.record.proof import Answers
from dpdoctor.record.trace import ScriptError, Trace

_LONGEST_MESSAGE = 20_000
_RELAYED = re.compile(r"Caught \w+ in (replica|DataLoader worker|pin memory thread)")


def new_trace() -> Trace:
    return Trace(socket.gethostname(), os.getpid(), sys.version.split()[0])


class Ending:
    """With no exchange, the trace stays in this process."""

    def __init__(self, exchange: Exchange | None, trace: Trace) -> None:
        self.trace = trace
        # Brings the trace up to date; its argument says whether this is the last time.
        self.gather: Callable[[bool], None] = lambda last: None
        # The first error that torch caught in another thread in order to raise a copy in the caller's.
        self.relayed: ScriptError | None = None
        # Saved beside the trace, in the runs that `fix` makes for itself.
        self.answers: Answers | None = None
        self.launcher_pid: int | None = None
        self._exchange = exchange
        self._owner = os.getpid()
        self._exit_now = os._exit

    def watch(self) -> None:
        # Registered before any handler of the script's, so it runs after them all.
        atexit.register(self._at_exit)

        @wrap(sys, "excepthook")
        def print_the_scripts_own(original: Any, kind: type, error: BaseException, tb: TracebackType | None) -> None:
            hide_our_frames(error)
            original(kind, error, frames.without_our_frames(tb))

        @wrap(sys, "exit")
        def note_the_cause(original: Any, status: object = None) -> None:
            # Hydra and torch's spawn catch the script's error, print it and exit.
            cause = sys.exc_info()[1]
            if status and cause is not None and not isinstance(cause, SystemExit):
                self.fail(cause)
            elif isinstance(status, str):
                self.trace.error = ScriptError("SystemExit", status, *(frames.user_site() or (None, None)))
            original(status)

        @wrap(os, "_exit")
        def save_first(original: Any, status: int) -> None:
            self.finish("finished")
            original(status)

    def adopt_after_fork(self) -> None:
        self._owner = self.trace.pid = os.getpid()

    def announce(self) -> None:
        trace = self.trace
        if self._exchange is None:
            return
        self._exit_if_orphaned()
        with contextlib.suppress(OSError):
            self._exchange.write_status(Status(trace.pid, trace.steps, trace.rank is not None, trace.ending))

    def save(self, last: bool = False) -> None:
        trace = self.trace
        self.gather(last)
        if trace.gpus or trace.error or trace.obstacle or trace.steps:
            trace.saved_at = time.time()
            try:
                if self._exchange is not None:
                    self._exchange.write_trace(trace)
                    if last and self.answers is not None:
                        self.answers.rank = trace.rank
                        self._exchange.write_answers(trace.pid, self.answers)
            except OSError as error:
                print(f"dpdoctor: cannot save its record: {error.strerror}", file=sys.stderr)
            self.announce()

    def finish(self, ending: Literal["finished", "stopped"]) -> None:
        if self.trace.ending == "running" and os.getpid() == self._owner:
            self.trace.ending = ending
            self.save(last=True)

    def stop(self, flush_files: bool) -> NoReturn:
        """Wait here for the launcher to end the process.

        No exception is raised, so no `except:` can resume the loop and no `finally:` saves a checkpoint.
        Ranks wait for each other in the same way, and none sees another vanish.
        """
        files = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
        if flush_files:
            files += [found for found in gc.get_objects() if issubclass(type(found), io.IOBase)]
        for file in files:
            with contextlib.suppress(Exception):
                file.flush()  # type: ignore[union-attr]
        self.finish("stopped")
        while True:
            self._exit_if_orphaned()
            with contextlib.suppress(BaseException):
                time.sleep(0.5)

    def _exit_if_orphaned(self) -> None:
        """Only the first process dies with a launcher that is killed; its ranks would hold their GPUs for ever."""
        if self.launcher_pid is not None and os.name == "posix":
            try:
                os.kill(self.launcher_pid, 0)
            except ProcessLookupError:
                self._exit_now(ExitCode.INTERRUPTED)
            except PermissionError:
                pass

    def give_up(self, reason: str) -> NoReturn:
        self.trace.obstacle = ScriptError("CannotAttach", reason)
        self.finish("finished")
        self._exit_now(ExitCode.NOT_MEASURED)

    def _at_exit(self) -> None:
        # The interpreter sets this for an uncaught error even when the script has its own excepthook.
        error = getattr(sys, "last_value", None)
        if error is not None:
            self.fail(error)
        self.finish("finished")

    def fail(self, error: BaseException) -> None:
        self.trace.error = self._describe(error)

    def _describe(self, error: BaseException) -> ScriptError:
        described = describe_error(error)
        with contextlib.suppress(Exception):
            hide_our_frames(error)
            described.traceback = "".join(traceback.format_exception(error))[-_LONGEST_MESSAGE:]
        origin = self.relayed
        if origin and origin.file and origin.type == described.type and _RELAYED.search(described.message):
            described.file, described.line = origin.file, origin.line
        return described


def describe_error(error: BaseException) -> ScriptError:
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        lines.append((error.filename, error.lineno))
    file, line = frames.first_user_site(reversed(lines)) or (None, None)
    try:
        message = str(error)[-_LONGEST_MESSAGE:]
    except Exception:
        message = ""
    return ScriptError(type(error).__name__, message, file, line)


def hide_our_frames(error: BaseException) -> None:
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        link = pending.pop()
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            link.__traceback__ = frames.without_our_frames(link.__traceback__)
            pending += [link.__cause__, link.__context__]
