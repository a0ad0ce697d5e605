"""Lists the changes, and makes several of them from one run and one survey of the script.

case = case_of(run, files, sources, survey)
case = carried(case, ported_files)      # After any other patch.
patch = stacked(case, [precision_for(run), Accumulation(4), Checkpointing()])
"""

from __future__ import annotations

from collections.abc import Iterable

from dpdoctor.changes.accumulation import Accumulation
from dpdoctor.changes.base import SourceChange
from dpdoctor.changes.bf16 import Bf16
from dpdoctor.changes.checkpointing import Checkpointing
from dpdoctor.changes.compile import Compile
from dpdoctor.changes.estimates import has_bf16
from dpdoctor.changes.fp16 import Fp16
from dpdoctor.changes.stacking import carried
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.record.run import Run

__all__ = ["Accumulation", "Bf16", "Checkpointing", "Compile", "Fp16", "precision_for", "stacked"]

# Each can be made after those before it.
_ORDER = (Bf16, Fp16, Accumulation, Checkpointing, Compile)


def precision_for(run: Run) -> SourceChange:
    """Return the mixed precision that the run's GPUs allow."""
    return Bf16() if has_bf16(run) else Fp16()


def stacked(case: Case, changes: Iterable[SourceChange]) -> Patch:
    """Return one patch for all the changes, which may come in any order. Raise NoPatch if one cannot be made."""
    patches: list[Patch] = []
    for change in sorted(changes, key=lambda change: _ORDER.index(type(change))):
        case = carried(case, patches[-1].changes) if patches else case
        patches.append(change.patch(case))
    contents = {path: content for patch in patches for path, content in patch.changes.items()}
    return Patch(
        " ".join(patch.summary for patch in patches),
        contents,
        keeps_outputs=all(patch.keeps_outputs for patch in patches),
        splits_batches_from=next(filter(None, (patch.splits_batches_from for patch in patches)), None),
        changes_statistics=any(patch.changes_statistics for patch in patches),
    )
