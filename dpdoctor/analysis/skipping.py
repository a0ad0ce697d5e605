"""Says what a default run skipped, what that leaves unknown, and whether it may have broken the script."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dpdoctor.analysis.endings import ended_well, failed_rank, summary_of
from dpdoctor.analysis.error_messages import COLLECTIVE_ON_THE_CPU, RANKS_ON_ONE_GPU
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Device, Run
from dpdoctor.record.skipping import Fallback, Skip, Skipped, SkippedLoop
from dpdoctor.units import counted, format_size

SKIPS: dict[Skip, str] = {
    "training": "skipping the middle of the epoch",
    "validation": "skipping the middle of validation",
    "interval": "advancing a counter to its next interval",
}
# Skipping changes nothing that a model, its backward pass or an import is given.
_IN_THE_MODEL = re.compile(r"torch/(nn/modules/module|autograd/\w+)\.py")
_NEVER_FROM_SKIPPING = ("ImportError", "ModuleNotFoundError", "OutOfMemoryError")
_MAX_LISTED = 3


def _records(run: Run) -> list[Skipped]:
    return [trace.observations.skipped for trace in run.processes if trace.observations.skipped]


def _loops(run: Run) -> list[SkippedLoop]:
    """Return each loop once, however many ranks and epochs ran it."""
    every = sorted((loop for found in _records(run) for loop in found.loops), key=lambda loop: loop.carried_bytes)
    return sorted({(x.site, x.trains, x.batches): x for x in every}.values(), key=lambda loop: not loop.trains)


def searches_of(run: Run) -> tuple[int, ...]:
    return tuple(loop.searched for found in _records(run)[:1] for loop in found.loops if loop.searched is not None)


def failed_late(run: Run) -> bool:
    """Return whether the script got through its first steps, and then failed for another reason than memory."""
    went_on = any(gpu.first_steps_peak_bytes is not None for trace in run.processes for gpu in trace.gpus)
    return went_on and run.script.ending == "failed" and not run.met_out_of_memory


def covers_job(run: Run) -> bool:
    return run.setup.options is not None and run.setup.options.whole_job


def skipped_through_job(run: Run) -> bool:
    """Return whether the run got to the end of an epoch by skipping. Some loops cannot be skipped."""
    return covers_job(run) and any(loop.trains for loop in _loops(run))


def is_held_to_first_steps(run: Run) -> bool:
    """Return whether the run stopped after its first steps, though the user gave no --steps."""
    options = run.setup.options
    is_default = options is not None and not (options.whole_job or options.steps_given or run.setup.shorten)
    return is_default and run.script.ending == "stopped"


def first_steps_peak(run: Run, device: Device) -> int:
    """Return the peak that a run of the first steps alone would have had."""
    gpus = [run.processes[process].gpus[index] for process, index in run.source_of(device).seen_as.items()]
    return sum(
        gpu.peak_allocated_bytes if gpu.first_steps_peak_bytes is None else gpu.first_steps_peak_bytes for gpu in gpus
    )


def skips_survived(run: Run) -> set[Skip]:
    """Return the kinds of skip that a run made, if it ended well."""
    if not ended_well(run):
        return set()
    made: set[Skip] = {"training" if loop.trains else "validation" for loop in _loops(run)}
    return made | {"interval"} if any(found.intervals for found in _records(run)) else made


def fallback_from(run: Run) -> Fallback | None:
    """Return the latest kind of skip, if the script then failed in a way that it may have caused."""
    rank, error = failed_rank(run), run.script.error
    if error is None or rank is None or rank.error is None or run.ran_out_of_memory:
        return None
    skipped, own = rank.observations.skipped, rank.error
    if skipped is None or skipped.latest is None or own.type in _NEVER_FROM_SKIPPING:
        return None
    if _IN_THE_MODEL.search(own.traceback or ""):
        return None
    if RANKS_ON_ONE_GPU.search(own.message) or COLLECTIVE_ON_THE_CPU.search(own.message):
        return None
    return Fallback(skipped.latest, summary_of(own), Site(own.file, own.line or 0) if own.file else None)


def _at(site: Site | None) -> str:
    return f" at {site.file}:{site.line}" if site else ""


def _named(loop: SkippedLoop) -> str:
    return f"the {'training' if loop.trains else 'evaluation'} loop{_at(loop.site)}"


def what_was_skipped(run: Run) -> list[str]:
    """Return sentences on how the run reached the late parts of the job."""
    loops = _loops(run)
    ran = [
        f"{loop.ran} of {'the' if loop.batches is None else f'{loop.batches:,}'} batches of {_named(loop)}"
        for loop in loops
    ]
    said = [f"The middle of each loop was skipped. These ran: {_listed(ran)}."] if ran else []
    if covers_job(run) and run.script.ending == "stopped" and not skipped_through_job(run):
        said.append(f"dpdoctor stopped the script after {counted(run.steps, 'step')}. --steps all runs it to its end.")
    for loop in loops:
        if loop.carried_bytes and loop.out_of_memory_at is None:
            said.append(
                f"The skipped batches of {_named(loop)} would have kept about {format_size(loop.carried_bytes)} "
                "(estimated). That much was allocated in their place, so the peaks include it."
            )
    intervals = {found.site: found for record in _records(run) for found in record.intervals}.values()
    if intervals:
        values = [f"{found.counter} = {found.value:,}{_at(found.site)}" for found in intervals]
        assumed = " The job is assumed to get that far." if any(found.is_assumed for found in intervals) else ""
        said.append(f"Branches that come every N steps were taken early, with {_listed(values)}.{assumed}")
    return said


def _listed(items: list[str]) -> str:
    more = len(items) - _MAX_LISTED
    return "; ".join(items[:_MAX_LISTED]) + (f"; and {more} more" if more > 0 else "")


def where_memory_ran_out(run: Run) -> list[str]:
    return [
        f"That is at about batch {loop.out_of_memory_at:,} of {loop.batches:,} (estimated): {_named(loop)} keeps "
        "memory from every batch, and what the skipped ones would keep was allocated in their place."
        for loop in _loops(run)
        if loop.out_of_memory_at is not None
    ]


def what_skipping_missed(run: Run) -> Iterator[str]:
    """Yield a sentence for each reason why the job's peak may be higher than the run's."""
    error = run.script.error
    for fallback in {found.error: found for found in run.fallbacks}.values():
        if error is None or (error.file, error.line) != fallback.site:
            what = "The run was repeated without that."
            if fallback.without != "validation" and run.script.ending == "stopped":
                what += " If the error is the script's own, --steps all will show it."
            yield f"After {SKIPS[fallback.without]}, the script failed{_at(fallback.site)} ({fallback.error}). {what}"
    for loop in _loops(run):
        if loop.sizes_vary and not loop.is_searched_whole:
            seen = f"{loop.ran + (loop.searched or 0):,}" + (f" of {loop.batches:,}" if loop.batches else "")
            yield (
                f"The peak is a lower bound: the batches of {_named(loop)} differ in size, and there was time to look "
                f"at about {seen} for the largest."
            )
        if loop.has_unknown_growth:
            yield f"The peak is a lower bound: memory grows with each batch of {_named(loop)}, by an unknown total."
    for found in [found for found in _records(run) if found.out_of_time_after is not None][:1]:
        seconds = counted(round(found.out_of_time_after or 0), "second")
        yield f"The run was stopped{_at(found.out_of_time_at)}, {seconds} after its first steps. --steps all goes on."
    if is_held_to_first_steps(run) and not run.setup.write_guard:
        yield "With --allow-writes only the first steps run, so that no checkpoint of yours is replaced."
