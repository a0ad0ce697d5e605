"""Writes a script's port to DDP, from what one run showed. Nothing is run, proved or printed here."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.strategies.ddp.porting import devices, wrappers
from dpdoctor.strategies.ddp.porting.decisions import Decisions
from dpdoctor.strategies.ddp.porting.files import Writes
from dpdoctor.strategies.ddp.porting.helpers import helper_module
from dpdoctor.strategies.ddp.porting.loaders import share_loaders
from dpdoctor.strategies.ddp.porting.losses import Joining, Loss, joinings
from dpdoctor.strategies.ddp.porting.script import Script, Study
from dpdoctor.strategies.ddp.porting.wrappers import DDP, Wrapping


@dataclass(frozen=True)
class Port:
    # New contents, by real path. The module of helpers is a new file.
    changes: dict[str, bytes]
    ranks: int
    # What follows torchrun's own options: the script and its arguments.
    arguments: list[str]
    # The GPUs to show to torchrun, where the script does not train on the first ones.
    gpus: list[int] = field(default_factory=list)
    # What it changes about the training, and why it may go wrong later. Each is a sentence.
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    joinings: tuple[Joining, ...] = ()
    weighs_ranks_alike: bool = False

    @property
    def command(self) -> list[str]:
        visible = ["env", f"CUDA_VISIBLE_DEVICES={','.join(map(str, self.gpus))}"] if self.gpus else []
        return [*visible, "torchrun", "--standalone", "--nproc-per-node", str(self.ranks), *self.arguments]


def port_of(
    study: Study, wrapping: Wrapping = DDP, patched: Mapping[str, bytes] | None = None, attempt: int = 0
) -> Port:
    """Return the port, or raise NoPatch with the reason.

    `patched` are files that other patches have changed since the run. A later `attempt` joins the ranks' losses in
    another way, for when the proof refuses the first.
    """
    facts, run = study.facts, study.run
    if any(trace.rank is not None for trace in run.processes):
        raise NoPatch("The script starts a process group already.")
    if not any(len(use.devices) > 1 and use.calls for use in facts.wrappers):
        raise NoPatch("The script trains no DataParallel wrapper on two or more GPUs.")
    if not facts.backward_passes or not facts.optimizer_steps:
        raise NoPatch("The run made no training step.")
    script = Script(study, {**study.patched, **(patched or {})})
    decisions = Decisions(script)
    gpus = devices.chosen_gpus(script)
    devices.start_group(script)
    devices.use_own_gpu(script)
    wrappers.wrap_in_ddp(script, wrapping)
    if wrapping.shards_optimizer:
        wrappers.shard_optimizers(script, decisions, wrapping.optimizer_helper)
    also_validates = share_loaders(script)
    chosen = tuple(
        _join(script, decisions, place, also_validates, attempt) for place in range(len(facts.backward_passes))
    )
    decisions.agree_on_training()
    Writes(script, decisions, wrapping.saves_together).port()
    changes = script.result()
    helpers = helper_module(script.used_helpers, "\n".join([*script.helper_texts, wrapping.helpers]))
    changes[os.path.join(study.folder, f"{script.module}.py")] = helpers.encode()
    arguments = [re.sub(r"(^|=)cuda:\d+$", r"\1cuda", word) for word in study.arguments]
    shown = [] if sorted(gpus) == list(range(len(gpus))) else gpus
    return Port(changes, len(gpus), arguments, shown, script.notes, script.doubts, chosen, script.weighs_ranks_alike)


def _join(script: Script, decisions: Decisions, place: int, also_validates: bool, attempt: int) -> Joining:
    found = script.facts.backward_passes[place]
    loss, candidates = Loss(script, found), joinings(found)
    refusals = []
    for joining in candidates[min(attempt, len(candidates) - 1) :]:
        try:
            loss.join(joining, decisions, also_validates)
        except NoPatch as refusal:
            refusals.append(refusal)
            continue
        if joining == "average" and "other" in found.reductions and not found.counts_targets:
            script.doubts.append(f"Only the proof's batches show that the loss of {loss.where} is a mean over samples.")
        return joining
    raise refusals[0]
