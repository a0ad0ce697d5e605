"""Writes a set-up's patch, runs it in the simulator, and compares its values with the script's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import psutil

from dpdoctor.analysis.devices import gpu_label, room_on
from dpdoctor.analysis.headroom import fill_of, fullest, top_of
from dpdoctor.analysis.problems import problem_of, stepped_once
from dpdoctor.changes.base import SourceChange, case_of
from dpdoctor.changes.catalog import stacked
from dpdoctor.changes.stacking import carried
from dpdoctor.changes.training import has_batch_norm, loop_owner, training_calls
from dpdoctor.codemod import diff
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.project import Files, Project, imported_files, texts_of
from dpdoctor.codemod.proof_cost import Workload
from dpdoctor.codemod.survey import Survey
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.commands.interruption import unless_interrupted
from dpdoctor.commands.patching import Fixer
from dpdoctor.commands.plan.estimates import batch_seconds
from dpdoctor.commands.plan.ports import Ports
from dpdoctor.commands.plan.recipes import Recipe
from dpdoctor.commands.plan.search import Failed, Wrong
from dpdoctor.commands.porting import DDP_RULES, ported_job
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.proof import Verdict, failure_of
from dpdoctor.commands.proof_of_changes import prove_changes
from dpdoctor.commands.secrets import masked
from dpdoctor.errors import DpdoctorError, is_debugging
from dpdoctor.launch import launcher
from dpdoctor.launch.own_ranks import TORCHRUN
from dpdoctor.launch.target import Target
from dpdoctor.record.proof import Experiment
from dpdoctor.record.results import Repair, SetUp
from dpdoctor.record.run import FORMAT, Run
from dpdoctor.rules.engine import diagnose
from dpdoctor.strategies.ddp.porting.port import Port
from dpdoctor.units import format_seconds, format_size

T = TypeVar("T")

_STRATEGIES: dict[str | None, Literal["ddp", "fsdp"]] = {"ddp": "ddp", "zero": "ddp", "fsdp2": "fsdp"}
_STEPS_OF_A_SURVEY = 3
_MAX_SECONDS_A_PROOF_RUN = 45.0
_STEPS_OF_A_PROOF, _ROWS_OF_A_PROOF = 3, 4
_NOT_COMPARED = "Not proved: values are compared only for the first set-up."


@dataclass(frozen=True)
class _Draft:
    """The script with some of a set-up's patches."""

    # New contents, by real path.
    files: dict[str, bytes] = field(default_factory=dict)
    port: Port | None = None
    proofs: tuple[str, ...] = ()


def survey_of(runner: Runner, target: Target, project: Project, run: Run) -> Case:
    """Run the script once more with no limit, and return what the changes need to know of it."""
    runner.progress("reading the training loop")
    files = Files(project, {})
    survey = Survey(run, files)
    # The changes touch only training, so the first steps will do, unless the job has several training loops.
    is_one_loop = len({call.stack[0] for call in training_calls(run) if call.stack}) == 1
    brief = {"skips": None, "steps": _STEPS_OF_A_SURVEY} if is_one_loop else {}
    job = runner.job(target, "discard", experiment=Experiment({}, survey.texts), unlimited=True, **brief)
    surveyed, answers = runner.experiment(job)
    unless_interrupted(surveyed)
    survey.take(answers)
    return case_of(run, files, files.sources(imported_files(run, answers)), survey)


class Trials:
    def __init__(self, runner: Runner, target: Target, project: Project, before: Run, case: Case) -> None:
        self._runner, self._target, self._project, self._before, self._case = runner, target, project, before, case
        self._ports = Ports(runner, target, project)
        self._drafts: dict[Recipe, _Draft | NoPatch] = {Recipe(): _Draft()}
        self._cases: dict[Recipe, Case] = {Recipe(): case}
        self._effects: dict[SourceChange, str | None] = {}

    def files(self, recipe: Recipe) -> dict[str, bytes]:
        return self._draft(recipe).files

    def effects(self, recipe: Recipe) -> list[str]:
        for change in recipe.changes:
            if change not in self._effects:
                self._effects[change] = change.effect(self._case)
        return list(filter(None, map(self._effects.get, recipe.changes)))

    def check(self, recipe: Recipe) -> None:
        self._draft(recipe)

    def _draft(self, recipe: Recipe) -> _Draft:
        if recipe not in self._drafts:
            try:
                self._drafts[recipe] = _refusing_on_bugs(lambda: self._write(recipe))
            except NoPatch as refusal:
                self._drafts[recipe] = refusal
        if isinstance(draft := self._drafts[recipe], NoPatch):
            raise draft
        return draft

    def _write(self, recipe: Recipe) -> _Draft:
        if recipe.changes:
            base = self._draft(recipe.base)
            patch = stacked(self._case_for(recipe.base), recipe.changes)
            return dataclasses.replace(base, files=base.files | patch.changes)
        if recipe.port:
            base = self._draft(Recipe(recipe.fixes))
            port = self._ports.write(recipe.port, base.files)
            return _Draft(base.files | port.changes, port, base.proofs)
        return self._with_fixes(recipe.fixes)

    def _case_for(self, base: Recipe) -> Case:
        if base not in self._cases:
            case = carried(self._case, self._draft(base).files)
            self._cases[base] = dataclasses.replace(case, ported_to=_STRATEGIES.get(base.port))
        return self._cases[base]

    def _with_fixes(self, rules: tuple[str, ...]) -> _Draft:
        """Return the patches of these rules, as `fix` writes and proves them."""
        fixer = Fixer(self._runner, self._target, self._project, unsafe=False, rules=rules)
        fixer.work(repair := Repair(FORMAT, self._before, self._before, ""))
        for rule in rules:
            if not any(attempt.applied for attempt in repair.attempts if attempt.rule == rule):
                reasons = (attempt.reason for attempt in repair.attempts if attempt.rule == rule)
                raise NoPatch(f"`fix` has no proved patch for {rule}. {next(filter(None, reasons), '')}".strip())
        proofs = (f"The patch for {each.rule} is proved. {each.proof}" for each in repair.attempts if each.applied)
        return _Draft(fixer.patched, None, tuple(proofs))

    def _job(self, draft: _Draft) -> launcher.Job:
        texts = texts_of(draft.files)
        if draft.port:
            return ported_job(self._runner, self._target, draft.port, texts)
        return self._runner.job(self._target, "discard", experiment=Experiment(texts))

    def run(self, recipe: Recipe) -> SetUp | Failed:
        draft, run = self._draft(recipe), self._before
        job = self._job(draft)
        if recipe != Recipe():
            self._runner.progress(f"trying {recipe.title}")
            run = unless_interrupted(self._runner.observe(job))
            if not run.met_out_of_memory:
                diagnose(run)
        if failed := self._fault_in(run, draft):
            if recipe != Recipe():
                self._runner.progress(f"{recipe.title}: {'does not fit' if failed.is_out_of_memory else 'not usable'}")
            return failed
        seconds = batch_seconds(run, self._case.run, recipe.micro_batches)
        if recipe != Recipe():
            self._runner.progress(
                f"{recipe.title}: {format_size(top_of(fullest(run)))}, {format_seconds(seconds or 0)} a step"
            )
        nodes = math.ceil((self._runner.options.ranks or 1) / self._runner.plan.gpus)
        command = masked(draft.port.command if draft.port else command_of(job.target, nodes))
        patch = diff.unified_diff(self._project.originals, draft.files) if draft.files else ""
        effects = self.effects(recipe)
        proofs = [*(draft.port.notes if draft.port else ()), *draft.proofs, *self._new_warnings(run)]
        if recipe.port or recipe.changes:
            proofs.append(_NOT_COMPARED)
        return SetUp(recipe.names, patch, command, run, recipe.title, seconds, effects, proofs)

    def _fault_in(self, run: Run, draft: _Draft) -> Failed | None:
        if run.met_out_of_memory:
            return Failed("It ran out of memory.", is_out_of_memory=True)
        known = {found.rule for found in self._case.run.findings if found.severity == "error"}
        for found in run.findings:
            is_ports_own = draft.port is not None and found.rule in DDP_RULES and found.severity != "note"
            if is_ports_own or (found.severity == "error" and found.rule not in known):
                return Failed(f"It brought a new fault, {found.rule}. {found.message}")
        if problem := problem_of(run):
            return Failed(f"With it the script {failure_of(run)}." if run.script.error else problem.headline)
        if run.script.ending == "stopped" and (once := stepped_once(run)):
            return Failed(f"The run ended before the second step of {once[0].type}, so its peak may lack that state.")
        if fill_of(device := fullest(run)) > 1:
            return Failed(
                f"With other values {gpu_label(run, device)} may need {format_size(top_of(device))}, and it has "
                f"{format_size(room_on(device))}.",
                is_out_of_memory=True,
            )
        return None

    def _new_warnings(self, run: Run) -> list[str]:
        known = {found.rule for found in self._case.run.findings}
        new = (found for found in run.findings if found.kind == "correctness" and found.severity == "warning")
        return [f"It has a new warning, {found.rule}. {found.message}" for found in new if found.rule not in known]

    def prove(self, recipe: Recipe, set_up: SetUp) -> Wrong | None:
        """Compare the set-up's values with the script's. Changes that round differently are left out of that."""
        if _NOT_COMPARED not in set_up.proofs:
            return None
        exact = dataclasses.replace(recipe, changes=tuple(change for change in recipe.changes if change.is_exact))
        said = []
        if verdict := self._verdict(exact):
            if verdict.outcome == "differs":
                return self._blame(exact, verdict)
            label = "Proved" if verdict.outcome == "agrees" else "Not proved"
            said.append(f"{label}: {dataclasses.replace(exact, fixes=()).title}. {verdict.text}")
        if inexact := " + ".join(change.name for change in recipe.changes if not change.is_exact):
            said.append(f"Not proved: {inexact}. Other rounding is intended, and may change how well the model trains.")
        set_up.proofs = [*(text for text in set_up.proofs if text != _NOT_COMPARED), *said]
        return None

    def _verdict(self, exact: Recipe) -> Verdict | None:
        if not (exact.port or exact.changes):
            return None
        work = Workload.of(self._case.run, psutil.cpu_count(logical=False) or 1)
        # A framework's accumulation is in the loader's batch size, so the proof cannot make that smaller.
        rows = work.rows if exact.micro_batches > 1 and loop_owner(self._case) else _ROWS_OF_A_PROOF
        seconds = _STEPS_OF_A_PROOF * work.seconds * min(1.0, max(rows, 1) / max(work.rows, 1))
        if seconds > (self._runner.options.timeout or _MAX_SECONDS_A_PROOF_RUN):
            return Verdict(
                "unverified",
                f"Comparing gradients would take two runs of about {seconds:,.0f} s on this CPU. "
                f"--timeout {100 * math.ceil(seconds / 50)} allows that.",
            )
        try:
            base, draft = self._draft(exact.base), self._draft(exact)
        except NoPatch as refusal:
            return Verdict("unverified", f"The exact changes cannot be written alone. {refusal}")
        if draft.port is None:
            return prove_changes(self._runner, self._target, self._case_for(exact.base), base.files, exact.changes)
        # Each rank needs enough rows for two micro-batches.
        rows = 4 if exact.micro_batches > 1 and has_batch_norm(self._case) else 2
        return self._ports.prove(draft.port, draft.files, rows)

    def _blame(self, exact: Recipe, verdict: Verdict) -> Wrong:
        port = self._draft(exact).port
        alone = self._verdict(exact.base) if port and exact.changes else verdict
        if port is None or alone is None or alone.outcome != "differs":
            return Wrong(exact, f"It computes something else. {verdict.text}")
        is_mended = "gradient" in alone.text and self._ports.join_losses_otherwise(port)
        if is_mended:
            self._drafts = {recipe: draft for recipe, draft in self._drafts.items() if not recipe.port}
            self._cases = {recipe: case for recipe, case in self._cases.items() if not recipe.port}
        return Wrong(Recipe(port=exact.port), f"The port computes something else. {alone.text}", is_mended)


def _refusing_on_bugs(write: Callable[[], T]) -> T:
    """Call the function. A bug in one codemod should not cost the user the other set-ups."""
    try:
        return write()
    except (NoPatch, DpdoctorError):
        raise
    except Exception as error:
        if is_debugging():
            raise
        raise NoPatch(f"Writing it failed, which is a bug in dpdoctor: {error!r}") from None


def command_of(target: Target, nodes: int = 1) -> list[str]:
    """Return the command with which the user would run the target, on each of these nodes."""
    if target.notebook_code is not None:
        return ["jupyter", "execute", target.argv[0]]
    if target.command[1 : 1 + len(TORCHRUN)] == list(TORCHRUN):
        return ["torchrun", f"--nnodes={nodes}" if nodes > 1 else "--standalone", *target.command[1 + len(TORCHRUN) :]]
    return ["python", *target.argv] if target.command[1:] == target.argv else target.argv
