"""Runs a target, and diagnoses what was seen."""

from __future__ import annotations

import copy
import dataclasses
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dpdoctor.analysis.endings import ended_well, obstacle_of
from dpdoctor.analysis.endings import exit_code as exit_code
from dpdoctor.analysis.endings import exit_code_of_profile as exit_code_of_profile
from dpdoctor.analysis.problems import problem_of
from dpdoctor.analysis.refusals import is_refused
from dpdoctor.analysis.skipping import SKIPS, fallback_from, searches_of, skips_survived
from dpdoctor.commands.assemble import assemble
from dpdoctor.commands.settings import Options, Plan, check_platform, make_plan
from dpdoctor.errors import BadInput, DpdoctorError
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.launch import host_memory, launcher, process
from dpdoctor.launch.excerpts import read_source
from dpdoctor.launch.nvml import Nvml
from dpdoctor.launch.own_ranks import as_ranks
from dpdoctor.launch.sandbox import tiers
from dpdoctor.launch.target import Target
from dpdoctor.launch.torch_build import installed_torch
from dpdoctor.launch.visibility import visible_physical_gpus
from dpdoctor.record.proof import Answers
from dpdoctor.record.run import Run, RunOptions
from dpdoctor.record.skipping import FIRST_STEPS, Fallback, Skip
from dpdoctor.rules.silencing import ignored_in
from dpdoctor.units import counted

Progress = Callable[[str], None]

# A script that grows its batch until memory runs out would never end.
_SECONDS_WITH_NO_LIMIT = 600


@dataclasses.dataclass(frozen=True)
class Runner:
    """Runs and diagnoses a command's jobs, under one plan that is made for this machine."""

    options: Options
    plan: Plan
    nvml: Nvml
    progress: Progress
    # What skipping was given up for the script. Every later run of it does without that too.
    fallbacks: list[Fallback] = dataclasses.field(default_factory=list)
    # What skipping an earlier run came through. A failure at another batch size is then the script's own.
    _harmless: set[Skip] = dataclasses.field(default_factory=set)
    _searches: dict[tuple[str, ...], tuple[int, ...]] = dataclasses.field(default_factory=dict)

    @classmethod
    def prepare(cls, target: Target, options: Options, progress: Progress) -> Runner:
        check_platform()
        build = installed_torch() if target.uses_our_python else None
        if target.uses_our_python and build is None:
            raise DpdoctorError(
                "torch is not installed beside dpdoctor.", "Install dpdoctor in the script's environment."
            )
        _check_ignored_rules(target, options)
        nvml = Nvml()
        plan = make_plan(options, target, None if nvml.problem else visible_physical_gpus(nvml.physical_gpus()), build)
        progress(_announcement(plan))
        if plan.settings.write_guard:
            tiers.set_up(plan.settings)
            if plan.settings.guard != "overlay":
                progress(tiers.announcement(plan.settings))
        return cls(options, plan, nvml, progress)

    def job(self, target: Target, output: process.Output, **settings: Any) -> launcher.Job:
        changed = dataclasses.replace(self.plan.settings, user_paths=target.user_paths, **settings)
        if changed.ranks:
            target = as_ranks(target, min(changed.ranks, self.plan.gpus))
        return launcher.Job(target, changed, self.plan.environment, output, self.options.timeout)

    def run_options(self) -> RunOptions:
        options, settings = self.options, self.plan.settings
        return RunOptions(
            self.plan.gpus,
            options.gpus is not None,
            list(options.gpu_memory),
            settings.steps,
            options.steps is not None,
            copied_free_memory=bool(settings.limits) and not options.gpu_memory,
            whole_job=settings.skips is not None,
            ranks=options.ranks,
        )

    def observe(self, job: launcher.Job) -> Run:
        """Run the job, and return its figures with no findings yet."""
        return self.experiment(job)[0]

    def experiment(self, job: launcher.Job) -> tuple[Run, list[Answers]]:
        reads_a_pipe = process.is_fed_by_a_pipe(job.target.command)
        run, answers = self._run(job)
        if job.settings.guard == "overlay" and is_refused(run) and not tiers.why_not("landlock", job.settings):
            for settings in (job.settings, self.plan.settings):
                settings.guard, settings.guard_reason = "landlock", "the copy-on-write view could not take a write"
            self.progress(f"running again; {tiers.announcement(job.settings)}")
            run, answers = self._run(job)
        while not (reads_a_pipe or _used_up_input(answers)) and (fallback := self._fallback_from(run, job)):
            self._do_without(fallback, job)
            run, answers = self._run(dataclasses.replace(job, output="discard"))
        self._harmless.update(skips_survived(run))
        # Runs that are compared with each other must choose the same batches.
        self._searches.setdefault(tuple(job.target.argv), searches_of(run))
        return run, answers

    def _fallback_from(self, run: Run, job: launcher.Job) -> Fallback | None:
        """Return what to do without, if the unchanged script failed and skipping may be the cause."""
        settings = job.settings
        if settings.experiment is not None or run.setup.strategy is not None:
            return None
        suspects = set(settings.skips or ()) - self._harmless
        if (fallback := fallback_from(run)) is None or fallback.without not in suspects:
            return None
        judged = copy.deepcopy(run)
        _diagnose(judged, None)
        return None if any(finding.severity == "error" for finding in judged.findings) else fallback

    def _do_without(self, fallback: Fallback, job: launcher.Job) -> None:
        """Give up one kind of skip for this job and all later ones."""
        self.progress(f"{fallback.error}; running again without {SKIPS[fallback.without]}")
        self.fallbacks.append(fallback)
        for settings in (self.plan.settings, job.settings):
            settings.skips = tuple(skip for skip in settings.skips or () if skip != fallback.without)
        self._searches.clear()

    def _run(self, job: launcher.Job) -> tuple[Run, list[Answers]]:
        measures = job.settings.backend == "cuda"
        quiet = job.output == "discard"
        job.settings.searches = self._searches.get(tuple(job.target.argv)) or self.options.searches
        with ThreadPoolExecutor(1) as meanwhile:
            # Done long before the script has imported torch. Should it fail, it fails again where it is needed.
            meanwhile.submit(_load_rules)
            outcome = launcher.run(
                job, self.nvml if measures else None, lambda n: None if quiet else self.progress(f"step {n} done")
            )
        run = assemble(job.target, dataclasses.replace(self.plan, settings=job.settings), outcome)
        if job.settings.ranks and run.steps and not any(trace.collectives for trace in outcome.traces):
            raise BadInput(
                "--ranks is for a script that starts a process group, and this one trained without.",
                "Leave it out, or give the script's own option for distributed training.",
            )
        run.setup.ignored_rules = list(self.options.ignore)
        run.setup.options, run.fallbacks = self.run_options(), list(self.fallbacks)
        if measures and self.nvml.problem:
            run.notes.append(
                f"NVML is not available ({self.nvml.problem}), so contexts and other programs are unknown."
            )
        return run, sorted(outcome.answers, key=lambda answers: answers.rank or 0)

    def diagnose(self, run: Run, job: launcher.Job) -> Run:
        self.diagnose_whole_step(run, job)
        return run

    def diagnose_whole_step(self, run: Run, job: launcher.Job) -> Run | None:
        """Fill in the run's findings. If they had to be judged on a second run with no memory limit, return that."""
        unlimited = None
        if job.settings.backend == "simulated" and job.settings.write_guard and _needs_a_second_run(run):
            self.progress("out of memory; running again with no limit, to see how much the step needs")
            unlimited = self._without_limits(run, job)
        _diagnose(run, unlimited)
        return unlimited

    def _without_limits(self, run: Run, job: launcher.Job) -> Run | None:
        """Return the same run with no limit on the GPUs. If that goes wrong, `run` gets a note and stands as it is."""
        # Two steps past the failure are enough: the optimizer's state has been alive with the activations by then.
        steps = min(job.settings.steps or run.steps + 3, run.steps + 3) if job.settings.skips is None else FIRST_STEPS
        try:
            unlimited = self.observe(_unlimited(job, steps))
        except Exception as error:
            reason = str(error) if isinstance(error, DpdoctorError) else f"dpdoctor itself failed: {error!r}."
        else:
            if unlimited.script.ending == "interrupted":
                run.script.ending = "interrupted"
            problem = problem_of(unlimited)
            if ended_well(unlimited) and not obstacle_of(unlimited) and len(unlimited.devices) == len(run.devices):
                return unlimited
            reason = problem.headline if problem else "It used other GPUs."
            if unlimited.script.ending in ("interrupted", "timed-out"):
                reason = "It was interrupted." if run.script.ending == "interrupted" else "It took too long."
        run.notes.append(f"A second run, with no limit on the GPUs, did not show what the whole step needs. {reason}")
        return None


def _unlimited(job: launcher.Job, steps: int) -> launcher.Job:
    """Return the job with no limit on the GPUs, its output hidden, and limits on its time and host memory."""
    return dataclasses.replace(
        job,
        settings=dataclasses.replace(job.settings, unlimited=True, steps=steps),
        output="discard",
        timeout=job.timeout or _SECONDS_WITH_NO_LIMIT,
        host_memory_cap=host_memory.available() // 2,
    )


def _used_up_input(answers: list[Answers]) -> bool:
    return any(found.read_stdin for found in answers) and not process.has_repeatable_input()


def _needs_a_second_run(run: Run) -> bool:
    return run.ran_out_of_memory or (run.met_out_of_memory and ended_well(run))


def profile(target: Target, options: Options, progress: Progress, output: process.Output = "inherit") -> Run:
    runner = Runner.prepare(target, options, progress)
    job = runner.job(target, output)
    return runner.diagnose(runner.observe(job), job)


def profile_with_patches(
    target: Target, options: Options, progress: Progress, output: process.Output = "inherit"
) -> Run:
    """Profile the target, and give each finding whose rule has a codemod its diff, or the reason why it has none."""
    runner = Runner.prepare(target, options, progress)
    started, reads_a_pipe = time.time_ns(), process.is_fed_by_a_pipe(target.command)
    job = runner.job(target, output)
    run, answers = runner.experiment(job)
    unlimited = runner.diagnose_whole_step(run, job)
    from dpdoctor.rules.engine import find_rule

    findings = [finding for finding in run.findings if find_rule(finding.rule).has_codemod]
    if not findings or target.generated or run.script.ending not in ("finished", "stopped", "failed"):
        return run
    # Imported late, since LibCST is slow to load.
    from dpdoctor.codemod.project import Project
    from dpdoctor.commands.suggest import Suggester

    single_run = None
    if options.allow_writes:
        single_run = "Writing one takes a second run, and with --allow-writes the script runs only once."
    elif job.settings.guard == "python":
        single_run = "Writing one takes a second run, and the write guard is not enforced here."
    elif reads_a_pipe or _used_up_input(answers):
        single_run = "Writing one takes a second run, and input from a pipe or a terminal cannot be given twice."
    if unlimited is not None:
        job = _unlimited(job, unlimited.steps)
    suggester = Suggester(runner, job, unlimited or run, answers, Project(started), single_run)
    for finding in findings:
        suggester.add_to(finding)
    return run


def _load_rules() -> None:
    """Import the rules. This file does so late, since they need pandas and a bad option should not wait for it."""
    from dpdoctor.rules.engine import all_rules

    all_rules()


def check_rule_names(names: Iterable[str]) -> None:
    for name in names:
        from dpdoctor.rules.engine import find_rule

        find_rule(name)


def _check_ignored_rules(target: Target, options: Options) -> None:
    check_rule_names(options.ignore)
    for path in filter(os.path.isfile, target.user_paths):
        if next(ignored_in(source := read_source(path)), None):
            from dpdoctor.rules.engine import check_comments

            check_comments(os.path.relpath(path), source)


def _diagnose(run: Run, unlimited: Run | None) -> None:
    from dpdoctor.rules.engine import diagnose

    if unlimited is None:
        diagnose(run)
        return
    # A fix is judged on the whole step, not on the part that fitted.
    for device, roomy in zip(run.devices, unlimited.devices, strict=True):
        device.needed_bytes = roomy.needed_bytes = roomy.peak_allocated_bytes
        device.needed_by_stage = roomy.stage_peaks
        roomy.limit_bytes = device.limit_bytes
    unlimited.phases = run.phases or unlimited.phases
    script, unlimited.script, unlimited.setup = unlimited.script, run.script, run.setup
    for trace, roomy_trace in zip(run.processes, unlimited.processes, strict=False):
        roomy_trace.out_of_memory, roomy_trace.error = trace.out_of_memory, trace.error
    diagnose(unlimited)
    unlimited.script = script
    run.findings, run.silenced, run.outlook = unlimited.findings, unlimited.silenced, unlimited.outlook
    run.step_range_seconds = unlimited.step_range_seconds if run.phases else None
    run.excerpts += [excerpt for excerpt in unlimited.excerpts if excerpt not in run.excerpts]
    run.notes += [note for note in unlimited.notes if note not in run.notes]


def _announcement(plan: Plan) -> str:
    settings = plan.settings
    if settings.backend == "cuda":
        return "measuring on this machine's GPUs"
    because = f", because {plan.reason}" if plan.reason else ""
    name = settings.unlisted_gpu or MODELS[settings.gpu_model].name
    return f"simulating {counted(settings.gpus, 'GPU')} ({name}){because}"
