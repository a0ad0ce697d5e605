"""Lets tempfile make real files: in the system's temp folder, or else in the mirror."""

from __future__ import annotations

import os
from typing import Any

from dpdoctor.probe.guard import faults, policy, view
from dpdoctor.probe.guard.table import TEMPORARY, table
from dpdoctor.probe.guard.wrapping import Function, naming, wrap_on_import
from dpdoctor.record import writes


def install() -> None:
    for name in ("_get_default_tempdir", "_mkstemp_inner", "mkdtemp"):
        wrap_on_import("tempfile", name, _making)
    wrap_on_import("tempfile", "mktemp", _reserving)


def _making(function: Function) -> Function:
    def make(*args: Any, **kwargs: Any) -> Any:
        token = policy.in_tempfile.set(True)
        try:
            made = function(*args, **kwargs)
        finally:
            policy.in_tempfile.reset(token)
        # The script gets the path on the real disk, which native code and subprocesses can use too.
        with faults.checked():
            return (made[0], view.for_reading(made[1])) if isinstance(made, tuple) else view.for_reading(made)

    return make


def _reserving(function: Function) -> Function:
    def reserve(*args: Any, **kwargs: Any) -> Any:
        name = function(*args, **kwargs)
        if os.path.isdir(os.path.dirname(name)):
            with naming(name):
                place = view.locate(name)
                if policy.is_in_temp_folder(place):
                    table.log(writes.TEMPORARY, place.path)
                    table.commit((place.path, TEMPORARY))
        return name

    return reserve
