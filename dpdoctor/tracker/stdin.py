"""Notes whether the script takes anything from its standard input, which a second run could not be given."""

from __future__ import annotations

import builtins
import sys
from typing import Any

from dpdoctor.compat.patch import wrap
from dpdoctor.record.proof import Answers


def watch(answers: Answers) -> None:
    """Set `answers.read_stdin` once `sys.stdin` or `input()` has returned data."""

    def read(original: Any, /, *args: Any) -> Any:
        data = original(*args)
        answers.read_stdin |= data not in (0, b"", None)
        return data

    if sys.__stdin__ is not None:
        for name in ("readinto", "readall"):
            wrap(sys.__stdin__.buffer.raw, name)(read)  # type: ignore[attr-defined]
        # On a terminal it does not go through `sys.stdin`.
        wrap(builtins, "input")(read)
