"""Mixed precision in bfloat16."""

from __future__ import annotations

from dataclasses import dataclass

from dpdoctor.analysis.timeline import Change
from dpdoctor.changes import estimates
from dpdoctor.changes.autocast import backward_on, check_full_precision, put_under_autocast
from dpdoctor.changes.base import SourceChange
from dpdoctor.changes.statements import line_of
from dpdoctor.changes.training import backward_calls, data_parallel_constructions, loop_owner, strategy_of
from dpdoctor.codemod.arguments import set_arguments, settings_call
from dpdoctor.codemod.autocast import SUBCLASS_NAME, hand_on_dtype
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.syntax.editing import Edits
from dpdoctor.codemod.syntax.source import NoPatch, last_name


@dataclass(frozen=True)
class Bf16(SourceChange):
    @property
    def name(self) -> str:
        return "bf16"

    def patch(self, case: Case) -> Patch:
        if not estimates.has_bf16(case.run):
            raise NoPatch("These GPUs have no bfloat16 arithmetic.")
        check_full_precision(case.run)
        edits = Edits()
        if owner := loop_owner(case):
            if strategy_of(case) == "dp":
                raise NoPatch("The replicas of Trainer's DataParallel would compute in float16. Launch with torchrun.")
            source, call = settings_call(case.sources, owner)
            setting = {"bf16": "True"} if owner == "trainer" else {"precision": edits[source].literal("bf16-mixed")}
            set_arguments(edits[source], call, **setting)
        else:
            split = put_under_autocast(case, edits, "bfloat16")
            for source, call in (place for place in backward_calls(case) if place[1] in split):
                line = line_of(backward_on(call, split[call]))
                edits[source].insert_after(source.statement_of(call), line)
            _keep_dtype_in_replicas(case, edits)
        return Patch("The forward pass and the loss run under autocast to bfloat16.", edits.result())

    def effect(self, case: Case) -> str:
        return (
            "Matrix products and convolutions are computed in bfloat16. The weights and the optimizer stay in float32."
        )

    def estimate(self, case: Case) -> Change:
        return estimates.in_half_precision(case.run)


def _keep_dtype_in_replicas(case: Case, edits: Edits) -> None:
    """Patch every DataParallel, since a flag may choose one that did not run."""
    built = data_parallel_constructions(case)
    if strategy_of(case) == "dp" and not built:
        raise NoPatch("The script does not build its DataParallel itself, so the replicas would compute in float16.")
    for source in dict.fromkeys(source for source, _ in built):
        calls = [call for other, call in built if other is source and not last_name(call).startswith(SUBCLASS_NAME)]
        if calls:
            hand_on_dtype(edits[source], calls)
