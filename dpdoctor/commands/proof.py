"""Runs a script with and without a patch, on real values, and says whether they compute the same."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Literal

import psutil

from dpdoctor.analysis.endings import ran
from dpdoctor.codemod.agreement import compare, has_substance
from dpdoctor.codemod.base import Patch
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.project import texts_of
from dpdoctor.codemod.proof_cost import Workload
from dpdoctor.commands.interruption import unless_interrupted
from dpdoctor.commands.profile import Runner
from dpdoctor.launch import host_memory
from dpdoctor.launch.target import Target
from dpdoctor.record.proof import Answers, Experiment, ProofConditions, SmallerBatch, Values
from dpdoctor.record.run import Run
from dpdoctor.strategies.single.conversion import OnOneGpu
from dpdoctor.units import MIB, counted, format_size

# For each run, unless --timeout says otherwise.
_MAX_SECONDS = 600.0
_MAX_STEPS = 5
# More steps are checked only while they take about this long.
_SECONDS_FOR_MORE_STEPS = 10.0
_SECONDS_TO_START = 5.0
# Otherwise glibc keeps freed tensors in a heap for each replica's thread. Huge pages make up for the page faults.
_RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(MIB), "THP_MEM_ALLOC_ENABLE": "1"}


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["agrees", "differs", "unverified"]
    # A sentence or two.
    text: str


@dataclass(frozen=True)
class Original:
    """The script before a patch."""

    # The files that earlier patches changed, by real path.
    texts: dict[str, str]
    coverage: Coverage


@dataclass(frozen=True)
class _Trial:
    texts: dict[str, str]
    marked: dict[str, str]
    conditions: ProofConditions
    steps: int
    on_one_gpu: bool = False
    # Go on until each optimizer has stepped twice.
    waits: bool = False


class Prover:
    def __init__(self, runner: Runner, target: Target) -> None:
        self._runner, self._target = runner, target
        self._seconds = runner.options.timeout or _MAX_SECONDS
        self._done: list[tuple[_Trial, Run, list[Answers]]] = []

    def prove(self, old: Original, new: dict[str, str], patch: Patch, run: Run, against_one_gpu: bool) -> Verdict:
        """Compare the values of both versions. `run` is whichever version's profile is the heavier, and ran through."""
        trial = self._original(old, patch, run, against_one_gpu)
        if isinstance(trial, str):
            return Verdict("unverified", trial)
        first, expected = self._values(trial)
        new_marked = texts_of(patch.witnessed.after if patch.witnessed else {})
        if not ran(first):
            return Verdict("unverified", f"With real values, the script {self._fate(first)}.")
        if reason := why_not_comparable(first, expected):
            return Verdict("unverified", reason)
        second, found = self._values(dataclasses.replace(trial, texts=new, marked=new_marked, on_one_gpu=False))
        if not ran(second):
            is_broken = second.script.ending in ("failed", "hung")
            outcome: Literal["differs", "unverified"] = "differs" if is_broken else "unverified"
            return Verdict(outcome, f"With real values{_with(trial)}, the patched script {self._fate(second)}.")
        agreement = compare(expected, found, patch.keeps_outputs, not against_one_gpu, self._simulates)
        if patch.splits_batches_from and found and found[0].backward_passes == expected[0].backward_passes:
            return Verdict("unverified", "The batches that were checked are too small to be split.")
        if agreement.mismatch is None:
            return Verdict("agrees", _account(trial, found, first, agreement.difference))
        if compare(expected, self._values(trial, again=True)[1], patch.keeps_outputs, True, self._simulates).mismatch:
            return Verdict("unverified", "Two runs of the script differ even with the same seeds.")
        beside = " from one GPU's" if against_one_gpu and " by " in agreement.mismatch else ""
        return Verdict("differs", f"With the patch{_with(trial)}, {agreement.mismatch}{beside}.")

    def doubt(self, old: Original, patch: Patch, run: Run, against_one_gpu: bool) -> str | None:
        """Return why the patch may go wrong later, going by what the proof ran of the script."""
        trial = self._original(old, patch, run, against_one_gpu)
        if isinstance(trial, str):
            return trial
        old.coverage.take(self._run(trial)[1])
        return next(iter(patch.doubts(old.coverage)), None)

    def _original(self, old: Original, patch: Patch, run: Run, against_one_gpu: bool) -> _Trial | str:
        """Return the cheapest trial that the script itself comes through, or why none can be afforded."""
        work = Workload.of(run, psutil.cpu_count(logical=False) or 1) if self._simulates else None
        marked = old.coverage.texts(patch.witnessed.before if patch.witnessed else {})
        sizes = dict.fromkeys(
            _still_split(size, patch) for size in (work.sizes(patch.joins_chunks) if work else [None])
        )
        found: _Trial | str = ""
        alike = against_one_gpu or patch.changes_statistics
        # The script may count on its own batch, or on torch's way of splitting.
        for uneven, smaller in itertools.product(dict.fromkeys([patch.joins_chunks, False]), sizes):
            if work and (obstacle := self._too_costly(work, smaller, patch.step)):
                if smaller == next(iter(sizes)):
                    return obstacle
                found = f"The script failed, or showed too little, with a smaller batch. {obstacle}"
                continue
            affordable = int(_SECONDS_FOR_MORE_STEPS / max(work.seconds_a_step(smaller) if work else 0, 1e-3))
            steps = max(patch.step, min(affordable, _MAX_STEPS, self._runner.plan.settings.steps or _MAX_STEPS))
            by_step = patch.splits_batches_from is not None or patch.defers_averaging
            conditions = ProofConditions(uneven, alike, smaller, by_step, patch.moves_to_host)
            found = _Trial(old.texts, marked, conditions, steps, against_one_gpu)
            if conditions.by_step and any(trace.frameworks for trace in run.processes):
                # Trainer and Lightning fetch each micro-batch, so each counts as a step.
                found = dataclasses.replace(found, steps=1, waits=True)
            if all(done != found for done, _, _ in self._done):
                self._runner.progress(_announcement(found, work))
            result, values = self._values(found)
            if result.script.ending != "failed" and (smaller is None or _shows_enough(result, values)):
                break
        return found

    def _values(self, trial: _Trial, again: bool = False) -> tuple[Run, list[Values]]:
        run, answers = self._run(trial, again)
        return run, [found.values for found in answers if found.values.gradients or found.values.outputs]

    def _run(self, trial: _Trial, again: bool = False) -> tuple[Run, list[Answers]]:
        for done, run, answers in self._done:
            if done == trial and not again:
                return run, answers
        job = self._runner.job(
            self._target,
            "discard",
            experiment=Experiment(trial.texts, trial.marked, trial.conditions),
            conversion=OnOneGpu() if trial.on_one_gpu else None,
            steps=trial.steps,
            wait_for_optimizers=trial.waits,
            # A run that waits would also skip through the job, and so meet other batches in each version.
            skips=None if trial.waits else self._runner.plan.settings.skips,
            real_values=self._simulates,
            unlimited=True,
        )
        environment = {**_RETURN_FREED_MEMORY, **job.environment}
        run, answers = self._runner.experiment(dataclasses.replace(job, timeout=self._seconds, environment=environment))
        unless_interrupted(run)
        self._done.append((trial, run, answers))
        return run, answers

    @property
    def _simulates(self) -> bool:
        return self._runner.plan.settings.backend == "simulated"

    def _too_costly(self, work: Workload, smaller: SmallerBatch | None, steps: int) -> str | None:
        if (needed := work.host_bytes(smaller)) > (free := host_memory.available()):
            return (
                f"Real values would take about {format_size(needed)} of host memory, and {format_size(free)} is free."
            )
        if (seconds := steps * work.seconds_a_step(smaller)) > self._seconds:
            return (
                f"Real values would take about {seconds:,.0f} s a run on this CPU; the limit is {self._seconds:g} s. "
                "Try a smaller batch, --shorten, or a longer --timeout."
            )
        return None

    def _fate(self, run: Run) -> str:
        if run.script.ending == "timed-out":
            return f"takes longer than {self._seconds:g} s (try a smaller batch, --shorten, or a longer --timeout)"
        return failure_of(run)


def why_not_comparable(run: Run, values: list[Values]) -> str | None:
    """Return why the values of a run that ended well can prove nothing, or None if they can."""
    if skipped := [guess for trace in run.processes for guess in trace.guesses if guess.kind == "skipped"]:
        return f"The simulation cannot compute {skipped[0].detail}. Use --backend cuda."
    if not has_substance(values):
        return "The script's gradients are all zero or not finite, so they show nothing."
    return None


def failure_of(run: Run) -> str:
    """Return how the run failed, in words that follow "the script"."""
    error = run.script.error or next((trace.obstacle for trace in run.processes if trace.obstacle), None)
    if error is None:
        if run.script.ending == "hung":
            return "hangs"
        return "runs out of time" if run.script.ending == "timed-out" else "uses no GPU"
    # The last line of an error that a replica passed on is the original.
    return f"fails ({error.type}: {error.message.strip().rpartition(chr(10))[2].removeprefix(f'{error.type}: ')[:200]})"


def _still_split(smaller: SmallerBatch | None, patch: Patch) -> SmallerBatch | None:
    """Return the smaller batch, at a size that a patch for micro-batches splits into equal parts."""
    if smaller is None or (samples := patch.splits_batches_from) is None:
        return smaller
    return dataclasses.replace(smaller, samples=samples) if samples < smaller.instead_of else None


def _shows_enough(run: Run, values: list[Values]) -> bool:
    """Return whether a smaller batch trained, and left no term empty, as one over pairs of samples may be."""
    terms: dict[str, bool] = {}
    for digest in (digest for found in values for digest in found.reads if digest.is_term):
        terms[digest.label] = terms.get(digest.label, False) or any(digest.sketch)
    return ran(run) and has_substance(values) and all(terms.values())


def _announcement(trial: _Trial, work: Workload | None) -> str:
    smaller = trial.conditions.smaller
    text = "running both versions with real values" + (f", at {_batch(smaller)}" if smaller else "")
    if work is None:
        return text
    seconds = 2 * (_SECONDS_TO_START + trial.steps * work.seconds_a_step(smaller))
    return f"{text}; estimated at {seconds:,.0f} s and {format_size(work.host_bytes(smaller))} of host memory"


def _batch(smaller: SmallerBatch) -> str:
    return f"a batch of {smaller.samples} instead of {smaller.instead_of} on {counted(smaller.replicas, 'GPU')}"


def _with(trial: _Trial) -> str:
    return " and unequal chunks" if trial.conditions.uneven else ""


def _account(trial: _Trial, found: list[Values], run: Run, difference: float) -> str:
    closeness = f"agree to {difference:.0e}" if difference else "are identical"
    beside = "the script's on one GPU" if trial.on_one_gpu else "the script's"
    chunks = ", with unequal chunks" if any(values.met_uneven_chunks for values in found) else ""
    compared = "gradients" if trial.conditions.by_step else "losses and gradients"
    where = "on real GPUs" if run.backend == "cuda" else "on the CPU"
    if smaller := trial.conditions.smaller:
        where += f", at {_batch(smaller)}"
    text = f"Its {compared} and {beside} {closeness} over {counted(run.steps, 'step')} {where}{chunks}."
    if any(values.met_dropout for values in found):
        is_off = trial.conditions.alike_on_one_gpu
        text += " Dropout was off in both." if is_off else " Dropout was on, with the same masks in both."
    else:
        text += " No dropout ran."
    if any(values.met_batch_norm for values in found):
        text += " BatchNorm used its running statistics in both."
    return text
