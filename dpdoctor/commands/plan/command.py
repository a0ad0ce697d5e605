"""Profiles a script, searches for set-ups that fit, and writes the best if asked to."""

from __future__ import annotations

import dataclasses
import difflib
import os
from collections.abc import Collection, Iterator

from dpdoctor.analysis.problems import exit_code_without_verdict, is_whole
from dpdoctor.codemod import diff, writing
from dpdoctor.codemod.project import Project
from dpdoctor.commands.interruption import was_interrupted
from dpdoctor.commands.plan.estimates import Estimator, without_failure
from dpdoctor.commands.plan.recipes import NAMES, Recipe, recipes_for
from dpdoctor.commands.plan.search import Search
from dpdoctor.commands.plan.shortfall import shortfall
from dpdoctor.commands.plan.trials import Trials, survey_of
from dpdoctor.commands.profile import Progress, Runner
from dpdoctor.commands.settings import Options
from dpdoctor.commands.targets import Request
from dpdoctor.errors import BadInput, DpdoctorError, ExitCode
from dpdoctor.launch.nvml import Nvml
from dpdoctor.launch.visibility import visible_physical_gpus
from dpdoctor.record.results import Planning
from dpdoctor.record.run import FORMAT, Run

_MAX_PLANS = 4


class NotWritten(Exception):
    """The set-ups stand, and are still worth showing."""

    def __init__(self, error: DpdoctorError, planning: Planning) -> None:
        self.error, self.planning = error, planning


def plan(
    request: Request, options: Options, progress: Progress, write: bool, without: Collection[str] = ()
) -> Planning:
    _check_usage(request, options, without)
    project, target = Project(), request.target(options)
    for path in filter(os.path.isfile, target.user_paths if write else ()):
        # Found now, so that a search of minutes is not lost to it.
        writing.check_writable(path)
    runner = Runner.prepare(target, _for_these_gpus(options), progress)
    # Where the ranks would have to share cores, two of them stand for all.
    settings = runner.plan.settings
    settings.max_processes = min(settings.max_processes or 2, max(2, os.cpu_count() or 1))
    # Even with --steps: under accumulation those may end before the optimizer's state is in the peak.
    settings.wait_for_optimizers = True
    job = runner.job(target, "discard")
    clock = [_cpu_seconds_of_runs()]
    before = runner.observe(job)
    clock.append(_cpu_seconds_of_runs())
    unlimited = runner.diagnose_whole_step(before, job)
    # Processor time, unlike the wall clock, hardly depends on what else the machine is doing.
    seconds_a_run = max(clock[1] - clock[0], _cpu_seconds_of_runs() - clock[1]) / len(before.processes or [1])
    planning = Planning(FORMAT, [], before, interrupted=before.script.ending == "interrupted")
    whole = without_failure(unlimited) if unlimited else before
    if planning.interrupted or not is_whole(whole):
        return planning
    project.note_written_files(before)
    planning.before_step_seconds = whole.busy_seconds or None
    try:
        case = survey_of(runner, target, project, whole)
    except KeyboardInterrupt:
        planning.interrupted = True
        return planning
    estimator, trials = Estimator(case, seconds_a_run), Trials(runner, target, project, before, case)
    search = Search(recipes_for(whole, without), estimator, trials)
    try:
        search.work()
        if not search.fitting:
            leanest = search.leanest() or Recipe()
            planning.shortfall = list(shortfall(whole, estimator, leanest, leanest in search.ran_out))
    except KeyboardInterrupt:
        planning.interrupted = True
    planning.interrupted |= was_interrupted()
    best = search.ranked()[:_MAX_PLANS]
    planning.plans, planning.rejected = [search.fitting[recipe] for recipe in best], search.rejected
    files = trials.files(best[0]) if best else {}
    planning.notes = list(_notes(planning, project, files))
    if skipped := "; ".join(recipe.title for recipe in search.skipped if recipe not in search.fitting):
        planning.notes.append(f"Not tried, to save time: {skipped}. --without steers the search.")
    if write and files and not planning.interrupted:
        try:
            writing.write(project, files)
        except DpdoctorError as error:
            raise NotWritten(error, planning) from None
        planning.written = sorted(map(os.path.relpath, files))
    return planning


def exit_code_of(planning: Planning) -> ExitCode:
    if planning.interrupted:
        return ExitCode.INTERRUPTED
    return ExitCode.DONE if planning.plans else exit_code_without_verdict(planning.before) or ExitCode.SCRIPT_FAILED


def _cpu_seconds_of_runs() -> float:
    return os.times().children_user + os.times().children_system


def _check_usage(request: Request, options: Options, without: Collection[str]) -> None:
    if request.model is not None:
        raise BadInput("plan patches a training script, and --model has none.", "Name the script, or use `fit`.")
    if options.allow_writes:
        raise BadInput("plan runs the script many times, so the write guard stays on.", "Leave out --allow-writes.")
    if options.backend == "cuda":
        raise BadInput(
            "plan always simulates, since it has to lift the limit on memory.",
            "Leave out --backend. It then simulates this machine's GPUs.",
        )
    for name in without:
        if name not in NAMES:
            hint = "".join(f"Did you mean {near}? " for near in difflib.get_close_matches(name, NAMES, 1))
            raise BadInput(f"--without: there is no change {name!r}.", f"{hint}There are {', '.join(NAMES)}.")


def _for_these_gpus(options: Options) -> Options:
    """Return the options for a simulation. Other commands simulate four GPUs on a machine with one; a plan must not."""
    options = dataclasses.replace(options, backend="simulated")
    if options.gpus or options.ranks or options.gpu_model or len(options.gpu_memory) > 1 or (nvml := Nvml()).problem:
        return options
    return dataclasses.replace(options, gpus=len(visible_physical_gpus(nvml.physical_gpus())) or None)


def _notes(planning: Planning, project: Project, files: dict[str, bytes]) -> Iterator[str]:
    if files and (folder := diff.folder_for(files)) != os.path.realpath(os.getcwd()):
        yield f"The diff's paths start from {os.path.relpath(folder)}."
    for path in sorted(project.stale.intersection(files)):
        yield f"{os.path.relpath(path)} changed while it was run."
    if planning.plans and _leaves_gpus_idle(planning.run):
        yield "The script trains on one GPU, and so does each set-up. Only a script with DataParallel gets a port."
    errors = dict.fromkeys(found.rule for found in planning.run.findings if found.severity == "error")
    if planning.plans and errors:
        yield f"The script has errors of its own, which `dpdoctor profile` explains: {', '.join(errors)}."


def _leaves_gpus_idle(run: Run) -> bool:
    return len(run.devices) > 1 and sum(bool(device.peak_allocated_bytes) for device in run.devices) == 1
