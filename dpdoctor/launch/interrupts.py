"""Handles Ctrl-C, SIGTERM and SIGHUP, which all stop the script and report what is known."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

from dpdoctor.launch import terminal

# timeout(1) signals its child and then its group, and some wrappers pass on a Ctrl-C that we get anyway.
_ECHO_SECONDS = 0.25
# After this long dpdoctor exits without a report: nobody may be reading the pipe that it goes to.
_REPORT_TIMEOUT_SECONDS = 30


class Interrupts:
    """Raises KeyboardInterrupt while there is nothing to lose.

    Once a script has been started, the first signal is only counted: no further run starts, and the command goes on
    to its report. A second signal exits without a report, but never before the run has been cleaned up.
    """

    def __init__(self) -> None:
        self.count = 0
        # Then the script has had the signal too.
        self.from_terminal = False
        self._last = -math.inf
        self._is_catching = self._is_held = self._has_results = self._owns_the_process = False

    def catch_from_now_on(self) -> None:
        """Catch the signals from now on. This is for the command line, where the process is dpdoctor's."""
        self._is_catching = self._owns_the_process = True
        for number in _signals():
            signal.signal(number, self._note)

    def ignore_from_now_on(self) -> None:
        for number in _signals():
            signal.signal(number, signal.SIG_IGN)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Defer KeyboardInterrupt during a run, from the creation of its folder to its removal."""
        with self._caught():
            self._is_held = self._has_results = True
            try:
                yield
            finally:
                self._is_held = False

    @contextlib.contextmanager
    def _caught(self) -> Iterator[None]:
        """Catch the signals only inside the block, so that a calling program keeps its own handlers between runs."""
        if self._is_catching or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._is_catching = self._is_held = True
        previous = {number: signal.signal(number, self._note) for number in _signals()}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
            self._is_catching, self.count, self._last = False, 0, -math.inf

    def _note(self, number: int, frame: object) -> None:
        if time.monotonic() - self._last < _ECHO_SECONDS:
            return
        self._last = time.monotonic()
        self.count += 1
        self.from_terminal = number == signal.SIGINT and terminal.is_ours()
        if self.count == 1 and self._owns_the_process and self._has_results:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.alarm(_REPORT_TIMEOUT_SECONDS)
        if not self._is_held and (self.count > 1 or not self._has_results):
            raise KeyboardInterrupt


def _signals() -> list[signal.Signals]:
    # Under nohup it is ignored, and stays so.
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


interrupts = Interrupts()
