"""Lets a signal interrupt a whole command, and not just one of its runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dpdoctor.launch.interrupts import interrupts

# This module is loaded before signals are caught, so it has to be quick to load.
if TYPE_CHECKING:
    from dpdoctor.record.run import Run


def interruptible(command: Callable[[], int]) -> int:
    """Run the process's one command and return its exit code. Raise KeyboardInterrupt if a signal came."""
    interrupts.catch_from_now_on()
    try:
        code = command()
    except Exception:
        # An import that is interrupted may raise something else.
        if not was_interrupted():
            raise
    finally:
        interrupts.ignore_from_now_on()
    if was_interrupted():
        raise KeyboardInterrupt
    return code


def was_interrupted() -> bool:
    return interrupts.count > 0


def unless_interrupted(run: Run) -> Run:
    if run.script.ending == "interrupted":
        raise KeyboardInterrupt
    return run
