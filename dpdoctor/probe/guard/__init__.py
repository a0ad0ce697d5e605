"""The write guard: a copy-on-write view of the file system, shared by the processes of one run.

`table` holds the shared state, `view` and `listing` read through it, `changes` writes through it, and
`policy` says what may touch the real disk. The other modules put these in the script's way.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from dpdoctor.probe.guard import downloads, importing, native, policy, stdlib, temporary, trackers
from dpdoctor.probe.guard.table import table


def install(scratch: str, exempt: Sequence[str]) -> None:
    """Divert this process's writes to `scratch`, but for those inside the `exempt` folders."""
    if table.scratch:
        return
    scratch = os.path.realpath(scratch)
    table.attach(scratch)
    policy.configure([scratch, *exempt])
    stdlib.install()
    importing.install()
    temporary.install()
    downloads.install()
    native.install()
    trackers.install(scratch)
