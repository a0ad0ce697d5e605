"""Says which writes may reach the real disk."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence

from dpdoctor.record.writes import SHARED_MEMORY, is_inside, is_kernels
from dpdoctor.tracker.guard.diversion import real
from dpdoctor.tracker.guard.diversion.view import Place

_open_folders: set[str] = set()


def configure(exempt: Sequence[str]) -> None:
    _open_folders.update(map(os.path.realpath, exempt))


def is_open(place: Place) -> bool:
    """Return whether the place is on the real disk and anything may be done to it."""
    if place.actual != place.path:
        return False
    # A file directly in /dev/shm may be shared memory, which native code opens by its name.
    is_shared = os.path.dirname(place.path) == SHARED_MEMORY and real.kind(place.path) != stat.S_IFDIR
    return is_shared or is_kernels(place.path) or is_inside(place.path, _open_folders)
