"""Writes a script's port to DDP, from what one run showed. Nothing is run, proved or printed here."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import libcst as cst

from dpdoctor.codemod.syntax.source import NoPatch, last_name, walk
from dpdoctor.strategies.ddp.porting import devices, wrappers
from dpdoctor.strategies.ddp.porting.decisions import Decisions
from dpdoctor.strategies.ddp.porting.files import Writes
from dpdoctor.strategies.ddp.porting.frameworks import port_framework
from dpdoctor.strategies.ddp.porting.helpers import helper_module
from dpdoctor.strategies.ddp.porting.loaders import seed_workers_apart, share_loaders
from dpdoctor.strategies.ddp.porting.losses import Joining, Loss, joinings
from dpdoctor.strategies.ddp.porting.script import Script, Study
from dpdoctor.strategies.ddp.porting.steps import skip_needless_reductions
from dpdoctor.strategies.ddp.porting.wrappers import DDP, Wrapping

_METRIC = re.compile("argmax|topk|accuracy|metric")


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
    # What sets up DDP for the script, such as "Trainer".
    framework: str | None = None
    # The script puts a set in order, which for strings differs between processes unless their hash seeds are equal.
    orders_sets: bool = False

    @property
    def command(self) -> list[str]:
        variables = [f"CUDA_VISIBLE_DEVICES={','.join(map(str, self.gpus))}"] if self.gpus else []
        variables += ["PYTHONHASHSEED=0"] if self.orders_sets else []
        return [
            *(["env", *variables] if variables else []),
            "torchrun",
            "--standalone",
            "--nproc-per-node",
            str(self.ranks),
            *self.arguments,
        ]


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
    if not facts.backward_passes or not facts.optimizer_steps:
        raise NoPatch("The run made no training step.")
    script = Script(study, {**study.patched, **(patched or {})})
    arguments = [re.sub(r"(^|=)cuda:\d+$", r"\1cuda", word) for word in study.arguments]
    if found := port_framework(script, wrapping.shards_optimizer or bool(wrapping.helpers)):
        return Port(script.result(), found.ranks, arguments, doubts=script.doubts, framework=found.title)
    if not any(len(use.devices) > 1 and (use.calls or use.trained_in_eval_mode) for use in facts.wrappers):
        raise NoPatch("The script trains no DataParallel wrapper on two or more GPUs.")
    decisions = Decisions(script)
    gpus = devices.chosen_gpus(script)
    devices.start_group(script)
    devices.use_own_gpu(script)
    wrappers.wrap_in_ddp(script, decisions, wrapping)
    if wrapping.shards_optimizer:
        wrappers.shard_optimizers(script, decisions, wrapping.optimizer_helper)
    also_validates = share_loaders(script)
    seed_workers_apart(script)
    chosen = tuple(
        _join(script, decisions, place, also_validates, attempt) for place in range(len(facts.backward_passes))
    )
    decisions.agree_on_training()
    if not wrapping.helpers:
        skip_needless_reductions(script, decisions)
    script.notes += _caveats(script)
    Writes(script, decisions, wrapping.saves_together).port()
    changes = script.result()
    script.notes += _packaging(script, changes)
    helpers = helper_module(script.used_helpers, "\n".join([*script.helper_texts, wrapping.helpers]))
    changes[os.path.join(study.folder, f"{script.module}.py")] = helpers.encode()
    shown = [] if sorted(gpus) == list(range(len(gpus))) else gpus
    ordered = script.sources_with(r"(?<!sorted\()\b(list|tuple|enumerate|array)\(set\(|\bfor .* in set\(")
    if ordered:
        script.notes.append(f"{ordered[0].shown} puts a set in order, so all ranks need the same PYTHONHASHSEED.")
    port = Port(changes, len(gpus), arguments, shown, script.notes, script.doubts, chosen, script.weighs_ranks_alike)
    return replace(port, orders_sets=bool(ordered))


def _caveats(script: Script) -> Iterator[str]:
    bodies = {source.body_of(statement) for source, statement in script.training}
    for source, call in script.calls("randperm|permutation"):
        in_loop = any(found in script.training_loops for found in source.around(call))
        if in_loop or "mix" in last_name(getattr(source.body_of(call), "name", call)):
            yield f"Where {source.where(call)} pairs samples at random, both now come from one rank's share."
            break
    names = ((source, name) for loop, source in script.training_loops.items() for name in walk(loop, cst.Name))
    if metric := next((source.where(name) for source, name in names if _METRIC.search(name.value)), None):
        yield f"While it trains, a metric from {metric} may be that of rank 0's share."
    for source, call in script.calls("backward"):
        is_method = isinstance(call.func, cst.Attribute) and not call.args and last_name(call.func.value) != "self"
        if is_method and source.body_of(call) not in bodies:
            yield f"The training at {source.where(call)} did not run with these arguments, and is not ported."
            break


def _packaging(script: Script, changes: Mapping[str, bytes]) -> Iterator[str]:
    """Say so if a package that can be installed now imports the helpers, which lie outside it."""
    folder = Path(script.study.folder)
    if not any((folder / name).is_file() for name in ("setup.py", "setup.cfg", "pyproject.toml")):
        return
    for path, content in changes.items():
        package = Path(path).parent
        if package != folder and (package / "__init__.py").is_file() and script.module.encode() in content:
            yield f"{os.path.relpath(path)} now imports {script.module}.py, so install that file with its package."
            return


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
        if joining == "average" and {"other", "scaled-sum"} & set(found.reductions) and not found.counts_targets:
            script.doubts.append(f"Only the proof's batches show that the loss of {loss.where} is a mean over samples.")
        return joining
    raise refusals[0]
