"""Proves that the exact changes of a set-up leave the script's gradients as they are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from dpdoctor.changes.base import SourceChange
from dpdoctor.changes.catalog import stacked
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.project import texts_of
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.proof import Original, Prover, Verdict
from dpdoctor.launch.target import Target


def prove_changes(
    runner: Runner, target: Target, case: Case, earlier: Mapping[str, bytes], changes: Iterable[SourceChange]
) -> Verdict | None:
    """Compare the script with and without the exact changes. None if there are none.

    `earlier` are the files as other patches left them, which `case` has too, and `target` is what runs those.
    Mixed precision and the compiler are left out of both versions, since their rounding would hide a difference.
    """
    if not (exact := [change for change in changes if change.is_exact]):
        return None
    patch, old = stacked(case, exact), Original(texts_of(earlier), Coverage([]))
    return Prover(runner, target).prove(old, texts_of({**earlier, **patch.changes}), patch, case.run, False)
