"""Watches a DataParallel script for its port to DDP, runs a port under torchrun, and proves it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from dpdoctor.analysis.endings import ran, summary_of
from dpdoctor.codemod.agreement import compare, has_substance
from dpdoctor.codemod.project import Project, imported_files, texts_of
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.commands.interruption import unless_interrupted
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.proof import Verdict, failure_of, why_not_comparable
from dpdoctor.launch import host_memory, launcher
from dpdoctor.launch.own_ranks import TORCHRUN
from dpdoctor.launch.target import Target
from dpdoctor.record.porting import PROOF_RANKS, PortConditions, PortFacts
from dpdoctor.record.proof import Experiment, ProofConditions, Values
from dpdoctor.record.run import Run
from dpdoctor.strategies.ddp.porting.port import Port
from dpdoctor.strategies.ddp.porting.script import Study
from dpdoctor.units import MIB, counted, format_size

_MAX_SECONDS = 600.0
# Weights, gradients, DDP's buckets and two optimizer states.
_COPIES_OF_THE_WEIGHTS = 5
# An error or a warning of one of these means that the port is wrong.
DDP_RULES = {
    "all-gather-drops-gradient", "buffers-overwritten", "collective-mismatch", "collective-on-wrong-device",
    "marked-ready-twice", "ranks-diverge", "ranks-read-same-data", "ranks-share-seed", "ranks-use-gpu0",
    "ranks-write-one-file",
}  # fmt: skip


def study_of(
    runner: Runner,
    target: Target,
    project: Project,
    patched: Mapping[str, bytes] | None = None,
    unlimited: bool = False,
) -> Study:
    """Run the script once, and return what `port_of` needs. The run has no findings yet."""
    experiment = Experiment(texts_of(patched or {}), watches_for_port=True)
    run, answers = runner.experiment(runner.job(target, "discard", experiment=experiment, unlimited=unlimited))
    if run.script.ending == "failed" and not run.ran_out_of_memory and not patched:
        # Only a plain run finds out whether skipping is to blame.
        known = len(runner.fallbacks)
        runner.observe(runner.job(target, "discard", unlimited=unlimited))
        if len(runner.fallbacks) > known:
            return study_of(runner, target, project, patched, unlimited)
    facts = max((found.port_facts for found in answers), key=lambda found: len(found.wrappers), default=PortFacts())
    arguments = python_arguments(target)
    if arguments[0] == "-m":
        folder, path = os.getcwd(), arguments[1].replace(".", os.sep)
        main = f"{path}.py" if os.path.isfile(f"{path}.py") else os.path.join(path, "__main__.py")
    else:
        folder, main = os.path.dirname(os.path.realpath(arguments[0])), os.path.relpath(arguments[0])
    files = {os.path.realpath(file): file for file in [*imported_files(run, answers), main]}
    return Study(run, facts, project, list(files.values()), main, os.path.realpath(folder), arguments, patched or {})


def python_arguments(target: Target) -> list[str]:
    """Return what Python is given, which is what torchrun is given too."""
    program, *arguments = target.command
    while arguments[:1] == ["-u"]:
        arguments = arguments[1:]
    if target.notebook_code is not None:
        raise NoPatch("torchrun cannot run a notebook. Save its code as a script first.")
    if not os.path.basename(program).startswith("python") or not arguments or arguments[0] in ("-c", "-"):
        raise NoPatch("The port needs the Python script itself. Name that, in place of the command that starts it.")
    return arguments


def ported_job(
    runner: Runner, target: Target, port: Port, texts: dict[str, str], ranks: int | None = None, **settings: Any
) -> launcher.Job:
    """Return the job that runs these texts under torchrun. They are the port's changes, or build on them."""
    ranks = ranks or port.ranks
    command = [target.command[0], *TORCHRUN, f"--nproc-per-node={ranks}", *port.arguments]
    under_torchrun = dataclasses.replace(target, argv=port.command, command=command)
    job = runner.job(under_torchrun, "discard", **{"experiment": Experiment(texts), **settings})
    if port.gpus and job.settings.backend == "cuda":
        visible = job.environment.get("CUDA_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = ",".join(visible.split(",")[gpu] if visible else str(gpu) for gpu in port.gpus)
        return dataclasses.replace(job, environment={**job.environment, "CUDA_VISIBLE_DEVICES": chosen})
    return job


def failure_of_port(run: Run) -> str:
    """Return how a rank failed, in words that follow "the script". torchrun's own error names no cause."""
    error = next((trace.error for trace in run.processes if trace.rank is not None and trace.error), None)
    if error is None or run.script.ending != "failed":
        return failure_of(run)
    return f"fails at line {error.line} of the ported {error.file} ({summary_of(error)[:200]})"


class PortProver:
    """Compares a script's gradients and validation outputs with those of each rank of a port, on the same batches."""

    def __init__(self, runner: Runner, target: Target, study: Study) -> None:
        self._runner, self._target, self._study = runner, target, study
        self._simulates = runner.plan.settings.backend == "simulated"
        self._originals: dict[PortConditions, tuple[Run, list[Values]]] = {}

    def prove(self, port: Port, texts: dict[str, str] | None = None, samples: int = 4) -> Verdict:
        """`texts` are all the changed files, where the port builds on other patches. `samples` is the least batch."""
        if port.framework:
            return Verdict("unverified", f"{port.framework} shares out the batches itself, so no values were compared.")
        weights = max(trace.parameter_bytes for trace in self._study.run.processes)
        if obstacle := self._too_large(PROOF_RANKS * _COPIES_OF_THE_WEIGHTS * weights):
            return Verdict("unverified", obstacle)
        # Unequal shares show a wrong weighting of the ranks.
        sizes = (samples,) if port.weighs_ranks_alike else (samples, samples + 1)
        small = PortConditions(2 * self._study.facts.accumulation, sizes)
        first, expected = self._original(conditions := small)
        if not (ran(first) and has_substance(expected)):
            if obstacle := self._too_large(2 * sum(device.peak_allocated_bytes for device in self._study.run.devices)):
                return Verdict("unverified", f"A smaller batch did not serve. {obstacle}")
            first, expected = self._original(conditions := dataclasses.replace(small, sizes=(), keeps_autocast=True))
        if not ran(first):
            return Verdict("unverified", f"With real values, the script {failure_of(first)}.")
        if reason := why_not_comparable(first, expected):
            return Verdict("unverified", reason)
        self._runner.progress(f"running the port on {PROOF_RANKS} ranks with real values")
        settings = self._settings(texts or texts_of({**self._study.patched, **port.changes}), conditions)
        second, ranks = self._values(ported_job(self._runner, self._target, port, {}, PROOF_RANKS, **settings))
        if not ran(second):
            is_broken = second.script.ending in ("failed", "hung")
            return Verdict("differs" if is_broken else "unverified", f"The ported script {failure_of_port(second)}.")
        if len(ranks) != PROOF_RANKS:
            return Verdict("differs", "The ported script makes no step. It may count on the size of its batches.")
        worst = 0.0
        for rank, found in enumerate(ranks):
            agreement = compare(expected, [found], True, True)
            if agreement.mismatch is not None:
                again = self._values(self._runner.job(self._target, "discard", **self._own_settings(conditions)))[1]
                if compare(expected, again, True, True).mismatch:
                    return Verdict("unverified", "Two runs of the script differ even with the same seeds.")
                return Verdict("differs", f"On rank {rank} of {PROOF_RANKS}, {agreement.mismatch} from the script's.")
            worst = max(worst, agreement.difference)
        return Verdict("agrees", _account(expected[0], first, conditions, worst))

    def _too_large(self, needed: int) -> str | None:
        if self._simulates and needed > (free := host_memory.available()):
            return (
                f"Real values would take about {format_size(needed)} of host memory, and {format_size(free)} is free."
            )
        return None

    def _original(self, conditions: PortConditions) -> tuple[Run, list[Values]]:
        if conditions not in self._originals:
            size = f"batches of {max(conditions.sizes)} samples at most" if conditions.sizes else "its whole batch"
            self._runner.progress(f"running the script with real values and {size}")
            job = self._runner.job(self._target, "discard", **self._own_settings(conditions))
            self._originals[conditions] = self._values(job)
        return self._originals[conditions]

    def _own_settings(self, conditions: PortConditions) -> dict[str, Any]:
        return self._settings(texts_of(self._study.patched), conditions)

    def _settings(self, texts: dict[str, str], conditions: PortConditions) -> dict[str, Any]:
        experiment = Experiment(texts, conditions=ProofConditions(alike_on_one_gpu=True), port=conditions)
        # One step past the first epoch, which takes in the validation after it.
        steps = conditions.batches // self._study.facts.accumulation + 1
        return {
            "experiment": experiment,
            "steps": steps,
            "skips": None,
            "shorten": None,
            "wait_for_optimizers": False,
            "real_values": self._simulates,
            "unlimited": True,
        }

    def _values(self, job: launcher.Job) -> tuple[Run, list[Values]]:
        # Otherwise glibc keeps freed tensors in a heap for each thread.
        environment = {"MALLOC_MMAP_THRESHOLD_": str(MIB), **job.environment}
        job = dataclasses.replace(job, timeout=job.timeout or _MAX_SECONDS, environment=environment)
        run, answers = self._runner.experiment(job)
        return unless_interrupted(run), [found.values for found in answers if found.values.gradients]


def _account(values: Values, run: Run, conditions: PortConditions, difference: float) -> str:
    what = "gradients and validation outputs" if values.outputs else "gradients"
    closeness = f"agree to {difference:.0e}" if difference else "are identical"
    where = "on real GPUs" if run.backend == "cuda" else "on the CPU"
    sizes = " and ".join(map(str, conditions.sizes))
    batches = f"the same batches of {sizes} samples" if sizes else "the same batches"
    text = (
        f"With {batches}, the {what} of {PROOF_RANKS} ranks and the script's {closeness} over "
        f"{counted(run.steps, 'step')} {where}."
    )
    if values.met_dropout:
        text += " Dropout was off in both."
    if values.met_batch_norm:
        text += " BatchNorm normalized each sample by itself in both."
    return text
