"""Runs one DataParallel script under several strategies."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from dpdoctor.analysis.endings import summary_of
from dpdoctor.analysis.problems import exit_code_without_verdict, is_whole, problem_of
from dpdoctor.analysis.skipping import failed_late
from dpdoctor.commands.compare.figures import add_figures, samples_per_step, wrapped_rows_per_step
from dpdoctor.commands.interruption import was_interrupted
from dpdoctor.commands.profile import Progress, Runner
from dpdoctor.commands.settings import Options
from dpdoctor.commands.targets import BATCH, Request
from dpdoctor.errors import BadInput, ExitCode
from dpdoctor.launch.own_ranks import TORCHRUN, starts_its_own_ranks
from dpdoctor.launch.target import parse_target
from dpdoctor.notebook.code import is_notebook
from dpdoctor.record.results import Comparison
from dpdoctor.record.run import FORMAT, Run
from dpdoctor.strategies.arms import StrategyArm
from dpdoctor.strategies.base import Conversion
from dpdoctor.strategies.ddp.verdict import RESULTS, verdict
from dpdoctor.strategies.dp.conversion import AsWritten
from dpdoctor.strategies.registry import STRATEGIES, modules_named


@dataclass(frozen=True)
class Choices:
    # None asks for all.
    strategies: Collection[str] | None
    batch: int | None = None
    ddp_script: str | None = None


def compare(request: Request, options: Options, choices: Choices, progress: Progress) -> Comparison:
    if request.takes_batch != (choices.batch is not None):
        raise BadInput(f"--batch and {BATCH} go together.", f"For example: compare --batch 32 train.py --batch {BATCH}")
    arm_modules = modules_named("compare")
    chosen = [name for name in arm_modules if choices.strategies is None or name in choices.strategies]
    if options.allow_writes and any(arm_modules[name].Arm.has_ranks for name in chosen) and not choices.ddp_script:
        raise BadInput("Under DDP every rank would write the same files at once.", "Leave out --allow-writes or --ddp.")
    if choices.ddp_script:
        parse_target([choices.ddp_script])
    runner = Runner.prepare(request.target(options, choices.batch), options, progress)
    # The script is no rank. Here --ranks only has all of the DDP arm's run.
    runner.plan.settings.ranks = None
    script = _Script(runner, request, choices.batch)
    comparison = _compare(script, choices, chosen)
    runs = comparison.runs
    broken = next((run for run in runs.values() if run.script.as_written == "runs" and failed_late(run)), None)
    if broken is None or (error := broken.script.error) is None:
        return comparison
    # Validation, above all, counts on seeing every sample, and a rank sees only its share.
    name = STRATEGIES[broken.setup.strategy or "ddp"].title
    note = f"With {name} the script failed after its first steps ({summary_of(error)}), so only those are compared."
    progress(note)
    script.runner.plan.settings.skips = None
    comparison = _compare(script, choices, chosen)
    for run in comparison.runs.values():
        run.notes.append(note)
    return comparison


def _compare(script: _Script, choices: Choices, chosen: list[str]) -> Comparison:
    arm_modules, request = modules_named("compare"), script.request
    # Always, since it shows how many GPUs the job uses and how much work a step is.
    dp = script.run("dp", AsWritten())
    comparison = Comparison(FORMAT, {"dp": dp})
    problem = problem_of(dp)
    if dp.script.ending == "interrupted" or (problem and problem.cause not in RESULTS):
        return comparison
    ranks = max((len(w.devices) for trace in dp.processes for w in trace.wrappers if trace.rank is None), default=0)
    if ranks < 2:
        if problem:
            # The script may have ended before it built its wrapper.
            return comparison
        comparison.refusal = (
            "The script uses DDP already, and compare starts from a DataParallel script; give this one as --ddp-script."
            if any(trace.rank is not None for trace in dp.processes)
            else "The script has no DataParallel wrapper on two or more GPUs, so there is nothing to compare it with."
        )
        return comparison

    if (asked := script.runner.options.ranks) not in (None, ranks):
        comparison.refusal = (
            f"DDP gets one rank for each of the wrapper's {ranks} GPUs, and --ranks asks for {asked:,}."
        )
        return comparison

    # A generated script takes its batches from a loader, however its size was given.
    takes_batch = choices.batch is not None and request.model is None
    arms: dict[str, StrategyArm] = {
        name: module.Arm(dp, partial(script.run, name), takes_batch) for name, module in arm_modules.items()
    }
    runs = comparison.runs
    for name in chosen:
        if not any(run.script.ending == "interrupted" for run in runs.values()):
            port = choices.ddp_script if name == "ddp" else None
            runs[name] = script.run_users_port(port, dp, ranks) if port else arms[name].run()
    for run in (run for run in runs.values() if run is not dp and run.script.error):
        is_alike = _place_of_error(run) == _place_of_error(dp)
        run.script.as_written = "fails-alike" if is_alike else None if problem else "runs"
    comparison.refusal = _unequal_work(runs, choices)
    comparison.runs = {name: runs[name] for name in chosen if name in runs} or runs
    if comparison.refusal is None:
        add_figures(comparison, dp, arms)
        for name in comparison.arms:
            arms[name].add_details(comparison, is_users_port=choices.ddp_script is not None)
        comparison.verdict = verdict(comparison, None if choices.ddp_script else dp)
    return comparison


def _place_of_error(run: Run) -> tuple[str | None, int | None, str] | None:
    error = run.script.error
    return (error.file, error.line, error.type) if error else None


@dataclass
class _Script:
    runner: Runner
    request: Request
    batch: int | None

    def run(self, name: str, conversion: Conversion, shares_batch: bool = False) -> Run:
        """Run the script for one strategy. `shares_batch` gives each rank its share of the batch as its argument."""
        if not was_interrupted():
            self.runner.progress(f"running with {STRATEGIES[name].title}")
        options, commands = self.runner.options, None
        if shares_batch and self.batch is not None:
            shares = [max(1, len(range(rank, self.batch, conversion.ranks))) for rank in conversion.running]
            commands = [self.request.target(options, share).command for share in shares]
        job = self.runner.job(self.request.target(options, self.batch), "discard", conversion=conversion)
        run = self.runner.observe(dataclasses.replace(job, rank_commands=commands))
        # Findings on a converted script would be about dpdoctor's own change.
        return self.runner.diagnose(run, job) if name == "dp" else run

    def run_users_port(self, path: str, dp: Run, ranks: int) -> Run:
        """Run a DDP script with the original's arguments. Its samples tell whether it takes the batch as a rank's."""
        given = list(self.request.words)
        scripts = (n for n, word in enumerate(given) if word.endswith((".py", ".ipynb")))
        script = 1 if given[:1] == ["-m"] else next(scripts, 1)
        words = [path, *given[script + 1 :]]
        if not is_notebook(path) and not starts_its_own_ranks(path):
            words = [*TORCHRUN, f"--nproc-per-node={ranks}", *words]
        port = dataclasses.replace(self, request=Request(words))
        run = port.run("ddp", AsWritten())
        if self.batch is not None and samples_per_step(run) == ranks * (samples_per_step(dp) or 0):
            run = dataclasses.replace(port, batch=max(1, self.batch // ranks)).run("ddp", AsWritten())
        return run


def _unequal_work(runs: dict[str, Run], choices: Choices) -> str | None:
    # An arm that failed later has still shown how much work it took on.
    counts = {name: samples_per_step(run) for name, run in runs.items() if is_whole(run) or name == "dp"}
    if is_whole(runs["dp"]) and counts["dp"] is None:
        return (
            "No training pass took a tensor, so the work in a step cannot be counted. Profile this script and its "
            "port one at a time, and compare the two saved runs."
        )
    wanted = counts["dp"] or counts.get("single")
    for name, count in counts.items():
        if wanted is not None and name != "dp" and count != wanted:
            if choices.ddp_script:
                advice = f"Give the port the same whole batch, with --batch N and {BATCH} among the arguments."
            elif choices.batch:
                advice = f"Check that {BATCH} sets the batch size, or give your own port with --ddp-script FILE."
            else:
                advice = (
                    f"The script makes its batches itself: give --batch N and put {BATCH} among its arguments, or "
                    "give your own port with --ddp-script FILE."
                )
            title = STRATEGIES[name].title
            return f"A step with {title} took {count or 'no'} samples, and one as written {wanted}. {advice}"
    written, ported = (wrapped_rows_per_step(runs[name]) if name in counts else None for name in ("dp", "ddp"))
    if written and ported and written != ported and is_whole(runs["dp"]):
        return (
            f"In a step the wrapped models took {ported} rows with DDP, and {written} as written: one of them makes "
            f"its own input. Give --batch N and put {BATCH} among the script's arguments, or use --ddp-script FILE."
        )
    return None


def exit_code(comparison: Comparison) -> ExitCode:
    """Return the command's exit code. An arm that fails is a result, as long as another ran."""
    codes = {exit_code_without_verdict(run) for run in comparison.runs.values()}
    if ExitCode.INTERRUPTED in codes:
        return ExitCode.INTERRUPTED
    return ExitCode.BAD_INPUT if comparison.refusal else min(codes)
