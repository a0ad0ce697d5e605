"""Runs one DataParallel script under several strategies."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Collection
from dataclasses import dataclass

from dpdoctor.analysis.advice.statements import calls_in
from dpdoctor.analysis.problems import exit_code_without_verdict, is_whole, problem_of
from dpdoctor.commands.compare.figures import add_figures, samples_per_step, wrapped_rows_per_step
from dpdoctor.commands.compare.verdict import RESULTS, verdict
from dpdoctor.commands.interruption import was_interrupted
from dpdoctor.commands.plan import Options
from dpdoctor.commands.profile import Bench, Progress
from dpdoctor.commands.targets import BATCH, Request
from dpdoctor.errors import BadInput, ExitCode
from dpdoctor.launch.excerpts import read_source
from dpdoctor.launch.target import parse_target
from dpdoctor.record.exchange import Strategy
from dpdoctor.record.results import STRATEGIES, Comparison
from dpdoctor.record.run import FORMAT, Run
from dpdoctor.strategies.ddp.port_steps import port_steps

# What DDP says of a parameter with no gradient, and of a buffer that it overwrote between two forward passes.
_NEEDS_TOLERANCE = re.compile("Expected to have finished reduction|modified by an inplace operation")
_TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


@dataclass(frozen=True)
class Choices:
    strategies: Collection[str]
    batch: int | None = None
    ddp_script: str | None = None


def compare(request: Request, options: Options, choices: Choices, progress: Progress) -> Comparison:
    if request.takes_batch != (choices.batch is not None):
        raise BadInput(f"--batch and {BATCH} go together.", f"For example: compare --batch 32 train.py --batch {BATCH}")
    if options.allow_writes and "ddp" in choices.strategies and not choices.ddp_script:
        raise BadInput("Under DDP every rank would write the same files at once.", "Leave out --allow-writes or --ddp.")
    if choices.ddp_script:
        parse_target([choices.ddp_script])
    arms = _Arms(Bench.prepare(request.target(options, choices.batch), options, progress), request, choices)
    # Always, since it shows how many GPUs the job uses and how much work a step is.
    dp = arms.as_written()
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

    runs = comparison.runs
    if "single" in choices.strategies:
        runs["single"] = arms.single()
    if "ddp" in choices.strategies and not any(run.script.ending == "interrupted" for run in runs.values()):
        runs["ddp"] = arms.own_port(dp, ranks) if choices.ddp_script else arms.ddp(dp, ranks)
    for run in (run for run in runs.values() if run is not dp and run.script.error):
        is_alike = _place_of_error(run) == _place_of_error(dp)
        run.script.as_written = "fails-alike" if is_alike else None if problem else "runs"
    comparison.refusal = _unequal_work(runs, choices)
    comparison.runs = {name: runs[name] for name in STRATEGIES if name in runs and name in choices.strategies} or runs
    if comparison.refusal is None:
        add_figures(comparison, dp)
        comparison.verdict = verdict(comparison)
        comparison.port = [] if choices.ddp_script else port_steps(comparison, dp, arms.needed_tolerance)
    return comparison


def _place_of_error(run: Run) -> tuple[str | None, int | None, str] | None:
    error = run.script.error
    return (error.file, error.line, error.type) if error else None


@dataclass
class _Arms:
    bench: Bench
    request: Request
    choices: Choices
    needed_tolerance: bool = False

    def _run(
        self, name: str, strategy: Strategy, batch: int | None, rank_commands: list[list[str]] | None = None
    ) -> Run:
        if not was_interrupted():
            self.bench.progress(f"running with {STRATEGIES[name]}")
        plain = self.bench.job(self.request.target(self.bench.options, batch), "discard", strategy=strategy)
        run = self.bench.observe(dataclasses.replace(plain, rank_commands=rank_commands))
        # The other arms are wrapped by us, and findings on our own port would help no one.
        return self.bench.diagnose(run, plain) if name == "dp" else run

    def as_written(self) -> Run:
        return self._run("dp", Strategy("as-written"), self.choices.batch)

    def single(self) -> Run:
        run = self._run("single", Strategy("single"), self.choices.batch)
        while len(run.processes) == 1 and len(run.devices) > 1 and not run.devices[-1].peak_reserved_bytes:
            del run.devices[-1], run.processes[0].gpus[-1]
        return run

    def ddp(self, dp: Run, ranks: int) -> Run:
        batch = self.choices.batch
        distinct = dp.backend == "cuda" and not dp.shares_one_card
        # A generated script takes its batches from a loader, however its size was given.
        by_argument = batch is not None and self.request.model is None
        devices, seen = next((w.devices, t.gpus) for t in dp.processes for w in t.wrappers if len(w.devices) == ranks)
        strategy = Strategy("ddp", tuple(devices), len(seen), shard_loaders=not by_argument, distinct_cards=distinct)
        commands = None
        if by_argument and batch is not None:
            shares = [max(1, len(range(rank, batch, ranks))) for rank in range(ranks)]
            commands = [self.request.target(self.bench.options, share).command for share in shares]
        run = self._run("ddp", strategy, batch, rank_commands=commands)
        if run.script.error and _NEEDS_TOLERANCE.search(run.script.error.message):
            self.needed_tolerance = True
            run = self._run("ddp", dataclasses.replace(strategy, tolerant=True), batch, rank_commands=commands)
        return run

    def own_port(self, dp: Run, ranks: int) -> Run:
        """It gets the script's arguments. Whether it reads the batch as the whole or as a rank's, its work tells."""
        assert self.choices.ddp_script is not None
        given = list(self.request.words)
        script = 1 if given[:1] == ["-m"] else next((n for n, word in enumerate(given) if word.endswith(".py")), 1)
        words = [self.choices.ddp_script, *given[script + 1 :]]
        if not _starts_its_own_ranks(self.choices.ddp_script):
            words = [*_TORCHRUN, f"--nproc-per-node={ranks}", *words]
        port = dataclasses.replace(self, request=Request(words))
        batch = self.choices.batch
        run = port._run("ddp", Strategy("as-written"), batch)
        if batch is not None and samples_per_step(run) == ranks * (samples_per_step(dp) or 0):
            run = port._run("ddp", Strategy("as-written"), max(1, batch // ranks))
        return run


def _starts_its_own_ranks(script: str) -> bool:
    try:
        calls = calls_in(ast.parse(read_source(script)))
    except (SyntaxError, ValueError):
        return True
    return any(ast.unparse(call.func).rpartition(".")[2] in ("spawn", "start_processes", "Process") for call in calls)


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
            return f"A step with {STRATEGIES[name]} took {count or 'no'} samples, and one as written {wanted}. {advice}"
    written, ported = (wrapped_rows_per_step(runs[name]) if name in counts else None for name in ("dp", "ddp"))
    if written and ported and written != ported and is_whole(runs["dp"]):
        return (
            f"In a step the wrapped models took {ported} rows with DDP, and {written} as written: one of them makes "
            f"its own input. Give --batch N and put {BATCH} among the script's arguments, or use --ddp-script FILE."
        )
    return None


def exit_code(comparison: Comparison) -> ExitCode:
    """An arm that fails is a result, as long as another ran."""
    codes = {exit_code_without_verdict(run) for run in comparison.runs.values()}
    if ExitCode.INTERRUPTED in codes:
        return ExitCode.INTERRUPTED
    return ExitCode.BAD_INPUT if comparison.refusal else min(codes)
