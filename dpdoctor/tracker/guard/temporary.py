"""Keeps what tempfile makes out of the report."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from dpdoctor.record import writes
from dpdoctor.tracker.guard import log
from dpdoctor.tracker.guard.wrapping import Function, wrap_on_import


def install(real_path: Callable[[Any], Any]) -> None:
    """Patch tempfile. `real_path` gives the path at which native code and subprocesses find a script's file."""
    for name in ("_mkstemp_inner", "mkdtemp"):
        wrap_on_import("tempfile", name, partial(_making, real_path))


def _making(real_path: Callable[[Any], Any], function: Function) -> Function:
    def make(*args: Any, **kwargs: Any) -> Any:
        made = function(*args, **kwargs)
        path = made[1] if isinstance(made, tuple) else made
        log.add(writes.UNLISTED, os.path.realpath(os.fsdecode(path)))
        return (made[0], real_path(path)) if isinstance(made, tuple) else real_path(path)

    return make
