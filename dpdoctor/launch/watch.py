"""Waits on a running script: for its end, its step limit, a time limit or an interrupt."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from dpdoctor.launch.family import Family
from dpdoctor.launch.nvml import Sampler
from dpdoctor.record.exchange import Exchange, Status

Ending = Literal["exited", "stopped", "interrupted", "timed-out"]

_POLL_SECONDS = 0.03
# For the other ranks to reach the step at which one has stopped, and for an interrupted script to unwind.
_STRAGGLER_SECONDS = 20.0
_UNWINDING_SECONDS = 5.0


class Interrupts:
    """Counts Ctrl-C and SIGTERM instead of raising, so that cleaning up cannot itself be cut short."""

    def __enter__(self) -> Interrupts:
        self.count = 0
        self.from_terminal = False
        self._previous = {}
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if number is not None and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, frame: object) -> None:
        self.count += 1
        self.from_terminal = number == signal.SIGINT and _in_foreground()

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)


@dataclass
class Watch:
    process: subprocess.Popen[bytes]
    family: Family
    exchange: Exchange
    sampler: Sampler | None
    on_step: Callable[[int], object]

    def until_over(self, timeout: float | None, interrupts: Interrupts) -> Ending:
        started, first_stop, steps, polls = time.monotonic(), None, 0, 0
        while not self._exits_within(_POLL_SECONDS) and not interrupts.count:
            if polls % 16 == 0:
                pids = self.family.update()
                if self.sampler:
                    self.sampler.our_pids = pids
            polls += 1
            statuses, now = self.exchange.statuses(), time.monotonic()
            if (latest := max((status.steps for status in statuses), default=0)) > steps:
                self.on_step(steps := latest)
            if any(status.state == "stopped" for status in statuses):
                first_stop = first_stop or now
                if not any(map(self._is_training, statuses)) or now - first_stop > _STRAGGLER_SECONDS:
                    return "stopped"
            if timeout is not None and now - started > timeout:
                self._interrupt(interrupts)
                return "timed-out"
        if not interrupts.count:
            return "exited"
        self._interrupt(interrupts)
        return "interrupted"

    def _is_training(self, status: Status) -> bool:
        is_rank = status.steps > 0 or status.is_rank
        return status.state == "running" and is_rank and self.family.is_alive(status.pid)

    def _interrupt(self, interrupts: Interrupts) -> None:
        # Ctrl-C has reached the script too, and a second signal would cut its unwinding short.
        if not interrupts.from_terminal and not self._exits_within(0.3):
            for pid in {self.process.pid, *(s.pid for s in self.exchange.statuses() if self._is_training(s))}:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGINT)
        deadline, seen = time.monotonic() + _UNWINDING_SECONDS, interrupts.count
        while time.monotonic() < deadline and interrupts.count == seen and not self._exits_within(_POLL_SECONDS):
            pass

    def _exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is not None


def _in_foreground() -> bool:
    with contextlib.suppress(OSError, AttributeError):
        return os.tcgetpgrp(2) == os.getpgrp()
    return False
