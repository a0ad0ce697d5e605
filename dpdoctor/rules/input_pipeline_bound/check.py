"""The step waits for its DataLoader."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.phases import training_steps
from dpdoctor.analysis.usage import under_trainer
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Loader, Trace
from dpdoctor.rules.base import Diagnosis, Evidence, Rule, time_severity
from dpdoctor.units import counted, format_seconds

# Fetching from memory takes a few milliseconds too, and workers would not shorten that.
_MIN_SECONDS = 10e-3
# The rest of the step may be an estimate, so the wait must stand out against this much more.
_MARGIN = 1.5
_USUAL_WORKERS = (4, 8)


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    run = evidence.run
    if run.script.argv[:1] == ["--model"]:
        # The loader is dpdoctor's own.
        return
    reported = sum(phase.seconds for phase in run.phases if phase.name == "data")
    rest = run.step_seconds - reported
    # Ranks run the same lines. The one that waits least shows what is the loader's doing and not the host's.
    found: dict[Site | None, list[tuple[float, Loader]]] = defaultdict(list)
    for trace in run.processes:
        for loader in trace.loaders:
            found[loader.site].append((_wait(trace, loader), loader))
    waits = [min(ranks, key=lambda pair: pair[0]) for ranks in found.values()]
    for wait, loader in waits:
        severity = time_severity(wait, wait + _MARGIN * rest)
        if severity is None or wait < _MIN_SECONDS or not rest:
            continue
        workers = _enough_workers(loader, wait, rest)
        how = f"has {counted(loader.workers, 'worker')}" if loader.workers else "loads in the training process"
        # The report's step may fall between two of the workers' bursts, or in one.
        differs = max(wait, reported) > _MARGIN * min(wait, reported)
        usually = f" Over all the steps that were seen, its usual wait is {format_seconds(wait)}." * differs
        message = (
            f"A step takes {format_seconds(run.step_seconds)}, and waits {format_seconds(reported)} of that "
            f"({reported / run.step_seconds:.0%}) for data. This loader {how}.{usually} "
            "The wait was timed on the machine that ran dpdoctor, and will differ with other CPUs and disks."
        )
        left = max(0.0, _loading(loader, wait, rest) / workers - rest)
        fix, site = _fix(run, loader, workers), loader.built_at or loader.site
        saving = reported * (wait - left) / sum(each for each, _ in waits)
        yield Diagnosis(severity, site, message, fix, saves_seconds=saving, basis="estimated")


def _wait(trace: Trace, loader: Loader) -> float:
    """In a training step after the loader's first. One slow fetch, such as a new epoch's, is not a pattern."""
    trained = training_steps(trace)
    by_step: dict[int, float] = defaultdict(float)
    for span in itertools.chain(*trained):
        if span.phase == "data" and span.site == loader.site:
            by_step[span.step] += span.seconds
    waits = sorted(list(by_step.values())[1:])
    # A validation loader is fetched from in few of the steps.
    if len(waits) < 2 or len(by_step) < len(trained) / 2:
        return 0.0
    if not loader.workers:
        return statistics.median_low(waits)
    # Workers deliver in bursts, so most steps may not wait at all.
    return statistics.fmean([*waits[:-1], waits[-2]])


def _loading(loader: Loader, wait: float, rest: float) -> float:
    """How long one process takes to make a batch."""
    return loader.workers * (wait + rest) if loader.workers else wait


def _enough_workers(loader: Loader, wait: float, rest: float) -> int:
    least, most = _USUAL_WORKERS
    return max(least, 2 * loader.workers, min(most, math.ceil(_loading(loader, wait, rest) / rest)))


def _fix(run: Run, loader: Loader, workers: int) -> str:
    if any(map(under_trainer, run.processes)):
        prose = f"Set dataloader_num_workers={workers} in TrainingArguments."
    else:
        prose = f"Give the DataLoader{at(loader.built_at)} num_workers={workers}, pin_memory=True."
    prose += " Workers cannot use a GPU, so the data set must return host tensors."
    if loader.samples is None:
        prose += " An IterableDataset must divide its samples by get_worker_info(), or every worker yields them all."
    return comment(prose)


RULE = Rule("input-pipeline-bound", "speed", check)
