"""A copy-on-write view of the file system for Python alone, where the kernel offers none.

`table` holds the state that the processes of a run share, `view` and `listing` read through it, `changes` writes
through it, and `policy` says what may touch the real disk. The other modules put these in the script's way.
"""

from __future__ import annotations

from collections.abc import Sequence

from dpdoctor.tracker.guard import faults, temporary
from dpdoctor.tracker.guard.diversion import commands, importing, native, policy, stdlib, view
from dpdoctor.tracker.guard.diversion.table import table


def install(scratch: str, exempt: Sequence[str], is_enforced: bool) -> None:
    """Divert this process's writes to `scratch`. `is_enforced` says that Landlock refuses the others."""
    table.attach(scratch)
    policy.configure([scratch, *exempt])
    stdlib.install()
    importing.install()
    temporary.install(faults.checked()(view.for_reading))
    native.install()
    commands.install(is_enforced)
