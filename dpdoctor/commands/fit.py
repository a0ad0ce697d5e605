"""Finds the largest batch that fits."""

from __future__ import annotations

import dataclasses

from dpdoctor.analysis.absent_ranks import ranks_in, worlds_of
from dpdoctor.analysis.batch_search import BatchSearch, Fullness
from dpdoctor.analysis.devices import highest, room_on
from dpdoctor.analysis.endings import exit_code, idle_optimizer, obstacle_of, ran
from dpdoctor.analysis.problems import exit_code_without_verdict
from dpdoctor.analysis.skipping import failed_late
from dpdoctor.commands.profile import Progress, Runner
from dpdoctor.commands.settings import Options
from dpdoctor.commands.targets import BATCH, Request
from dpdoctor.errors import BadInput, ExitCode
from dpdoctor.record.exchange import Repetition
from dpdoctor.record.results import Fit, Trial
from dpdoctor.record.run import FORMAT, Run
from dpdoctor.record.skipping import FIRST_STEPS
from dpdoctor.strategies.dp.conversion import AsWritten
from dpdoctor.strategies.registry import NARROWER_ROLES
from dpdoctor.units import GIB

_MAX_TRIALS = 12


def fit(request: Request, options: Options, progress: Progress) -> Fit:
    if not (request.takes_batch or request.chooses_inputs):
        raise BadInput(
            f"fit needs {BATCH} among the script's arguments, to know where the batch size goes.",
            f"For example: dpdoctor fit train.py --batch-size {BATCH}, or dpdoctor fit train.ipynb BATCH_SIZE={BATCH}",
        )
    if options.backend == "auto":
        options = dataclasses.replace(options, backend="simulated")
    runner = Runner.prepare(request.target(options, 1), options, progress)
    gpus, search = options.ranks or runner.plan.gpus, BatchSearch()
    runs: dict[int, Run] = {}
    trials: list[Trial] = []
    samples_a_unit = 0.0
    repetition, is_per_rank = None, False
    while (each := search.next_batch()) is not None and len(trials) < _MAX_TRIALS:
        job = runner.job(request.target(options, each * gpus), "discard", conversion=AsWritten(), repetition=repetition)
        run = runner.observe(job)
        if not trials and gpus > 1 and _is_each_ranks_own(run, each * gpus):
            # Steps of one sample a rank are steps of the argument itself.
            gpus, is_per_rank = 1, True
            continue
        if failed_late(run) and search.best is not None:
            # The last batch may be one that the script cannot take, such as one sample under BatchNorm.
            progress(f"batch {each * gpus}: fails after the first steps")
            if each - 1 == search.best:
                search.note(each, None)
                continue
            each -= 1
            target = runner.job(request.target(options, each * gpus), "discard").target
            run = runner.observe(job := dataclasses.replace(job, target=target))
        runs[each] = run
        # A peak without the optimizer's state would approve a batch that does not fit.
        lacks_update = idle_optimizer(run) is not None
        fits = ran(run) and not (run.met_out_of_memory or obstacle_of(run) or (lacks_update and search.best is None))
        is_interrupted = run.script.ending == "interrupted"
        if is_interrupted and search.best is not None:
            # The largest that fitted says more than a trial that was cut short.
            run = runs[search.best]
            run.script.ending = "interrupted"
        repeated = _was_repeated(run, repetition)
        # A script may count on each sample coming once. That says nothing against the batches that did fit.
        broke = repeated and not (fits or run.met_out_of_memory)
        if is_interrupted or not (fits or run.met_out_of_memory or broke):
            return Fit(FORMAT, None, runner.diagnose(run, job), trials)
        # The first batch shows how many samples one unit of the script's argument stands for.
        taken = _largest_batch_taken(run) / (each * gpus)
        samples_a_unit = samples_a_unit or taken
        stepped_before = search.best is not None and runs[search.best].steps > 0
        short = broke or (
            fits
            and search.best is not None
            and (taken < samples_a_unit or lacks_update or (stepped_before and not run.steps))
        )
        fits = fits and not short
        trials.append(Trial(each * gpus, fits, run.highest_peak, short, repeated))
        repetition = repetition or (_repetition_for(run) if fits else None)
        progress(f"batch {each * gpus}: {trials[-1].outcome}")
        if len(trials) == 1 and fits and not is_per_rank and (used := _gpus_sharing_a_batch(run)) != gpus:
            # The script uses fewer GPUs than it sees, or gives each rank the whole number.
            runs, search, each, gpus = {each * gpus // used: run}, BatchSearch(), each * gpus // used, used
        search.note(each, _fullness(run) if fits else None)

    best = search.best
    run = runs[best or 1]
    runner.diagnose(run, runner.job(request.target(options, (best or 1) * gpus), "discard"))
    larger = _batch_after_fixes(runs, search)
    return Fit(FORMAT, best and best * gpus, run, trials, larger and larger * gpus, search.unbounded)


def exit_code_of(result: Fit) -> ExitCode:
    return exit_code_without_verdict(result.run) if result.batch is None else exit_code(result.run)


def _repetition_for(run: Run) -> Repetition | None:
    """Plan to give larger batches as many steps as this run made. The training set is taken to be the largest."""
    samples = max((loader.samples or 0 for trace in run.processes for loader in trace.loaders), default=0)
    return Repetition(samples, max(run.steps, FIRST_STEPS)) if samples else None


def _was_repeated(run: Run, repetition: Repetition | None) -> bool:
    loaders = (loader for trace in run.processes for loader in trace.loaders)
    return repetition is not None and any(repetition.applies_to(found.samples, found.batch_size) for found in loaders)


def _largest_batch_taken(run: Run) -> int:
    return sum(ranks_in(trace) * max(trace.samples_by_step.values(), default=0) for trace in run.processes)


def _is_each_ranks_own(run: Run, batch: int) -> bool:
    """Return whether every rank of a large job took the whole number as its own batch."""
    taken = [size for trace in run.processes for size in trace.samples_by_step.values()]
    taken = taken or [loader.batch_size or 0 for trace in run.processes for loader in trace.loaders]
    # With no batch seen, one that did not fit may have been a rank's own.
    return bool(worlds_of(run)) and (max(taken) >= batch if taken else run.met_out_of_memory)


def _gpus_sharing_a_batch(run: Run) -> int:
    splits = [len(wrapper.devices) for trace in run.processes for wrapper in trace.wrappers if trace.rank is None]
    return max(splits, default=max(1, sum(ranks_in(trace) for trace in run.processes if trace.rank is not None)))


def _fullness(run: Run) -> Fullness:
    return Fullness(
        [device.peak_allocated_bytes / room_on(device) for device in run.devices],
        [device.peak_reserved_bytes / room_on(device) for device in run.devices],
    )


def _batch_after_fixes(runs: dict[int, Run], search: BatchSearch) -> int | None:
    """Estimate the largest batch after the fixes, from the constant and the per-sample parts of the new peak."""
    if search.best is None or (run := runs[search.best]).outlook is None:
        return None
    top = highest(run)
    if len({room_on(device) // GIB for device in run.devices}) > 1:
        # A fix moves memory between GPUs, so among unequal ones the highest peak does not tell the limit.
        return None
    of_any_batch = ("parameter", "buffer", "workspace", "gradient", "communication-buffer", *NARROWER_ROLES)
    fixed = sum(row.bytes for row in top.at_peak if row.category in of_any_batch)
    if not any(f.rule == "optimizer-state-on-gpu0" and f.severity == "warning" for f in run.findings):
        fixed += sum(row.bytes for row in top.at_peak if row.category == "optimizer-state")
    growing = run.outlook.peak_allocated_bytes - fixed
    larger = int(search.best * (run.highest_peak - fixed) / growing) if growing > 0 else 0
    return larger if larger > search.best else None
