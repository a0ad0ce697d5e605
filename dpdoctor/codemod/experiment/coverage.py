"""Notes which parts of a marked script ran, and from which lines each of its functions was called."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from types import FrameType

from dpdoctor.compat import frames
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import REACHED, Answers, Caller

_callers: dict[int, list[Caller]] = {}
_known: set[tuple[int, str, int, bool]] = set()


def install(is_compiling: Callable[[], bool] = bool) -> None:
    """Define the builtin that the marks call. It returns None, so that `mark or value` is the value."""

    def reached(number: int, begins_function: bool = False) -> None:
        if not is_compiling():
            _callers.setdefault(number, [])
            if begins_function:
                _note_callers(number)

    vars(builtins)[REACHED] = reached


def report_to(answers: Answers) -> None:
    answers.reached = _callers


def _note_callers(number: int) -> None:
    lines, in_wrapper = [], False
    # A replica's callers wait in another thread.
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame is not None:
            file = frame.f_code.co_filename
            in_wrapper = in_wrapper or file.endswith("/nn/parallel/data_parallel.py")
            if path := frames.user_file(file):
                lines.append((path, frame.f_lineno or 0))
            frame = frame.f_back
    for path, line in lines:
        if (key := (number, path, line, in_wrapper)) not in _known:
            _known.add(key)
            _callers[number].append(Caller(Site(path, line), in_wrapper))
