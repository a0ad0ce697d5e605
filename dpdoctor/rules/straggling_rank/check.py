"""The other ranks wait for one rank, step after step."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence

from dpdoctor.analysis.fix_text import comment
from dpdoctor.record.trace import Trace
from dpdoctor.rules.base import Diagnosis, Evidence, Rule, time_severity
from dpdoctor.rules.straggling_rank.own_time import OwnTime, Part, own_times
from dpdoctor.units import counted, format_seconds

_MIN_STEPS = 4
_MIN_SECONDS = 5e-3
# A rank is late in a step if it has this much of its usual delay there.
_PART_OF_USUAL = 0.5
_ON_THE_HOST = ("data", "other")

_FIXES = {
    "data": (
        "Give this rank's loader what the others have: as many free CPU cores and workers, as fast a disk, and "
        "samples that are no costlier to load."
    ),
    "other": (
        "Look there for work that only this rank does, such as logging or plotting under a test of the rank. "
        "Do it every so many steps, or hand it to a background thread."
    ),
}
_FIX_ON_THE_GPU = (
    "If this rank's batches are larger or longer, even them out. If they are not, its GPU or its CPU cores are slower: "
    "look for another program on them, and for throttling with nvidia-smi -q -d PERFORMANCE."
)


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    run = evidence.run
    jobs: dict[str | None, dict[int, Trace]] = {}
    for trace in run.processes:
        # A span with `work` was priced by the cost model, and not measured.
        if (log := trace.collectives) and log.rank is not None and all(span.work is None for span in trace.spans):
            jobs.setdefault(log.job, {})[log.rank] = trace
    for job in jobs.values():
        traces = list(job.values())
        steps = own_times(traces) if len(job) > 1 else {}
        last_timed = max((span.step for span in traces[0].spans if span.timed), default=0)
        late = {place: delay for place in range(len(job)) if (delay := _usual_delay(steps, place, last_timed))}
        # A delay as long as the report's step has passed by the steps that gave its time.
        if not late or max(late.values()) >= run.step_seconds:
            continue
        place = max(late, key=late.__getitem__)
        delay, (part, lost) = late[place], _where(list(steps.values()), place)
        severity = time_severity(delay, run.step_seconds)
        # Ranks that share a GPU wait for each other's kernels, in an order that may well persist.
        if severity is None or (run.shares_one_gpu and part.phase not in _ON_THE_HOST):
            continue
        ranks = list(job)
        like_it = [str(ranks[other]) for other in late if other != place and late[other] >= _PART_OF_USUAL * delay]
        where = "the loop's own code, after this line" if part.phase == "other" and part.site else part.phase
        message = (
            f"The other ranks wait in their collectives for rank {ranks[place]}, which is {format_seconds(delay)} "
            f"late in a step of {format_seconds(run.step_seconds)}. That is the median of "
            f"{counted(len(steps), 'step')}. It loses {format_seconds(lost)} in {where}."
        )
        if like_it:
            message += f" Also late: {'ranks' if len(like_it) > 1 else 'rank'} {', '.join(like_it)}."
        fix = comment(_FIXES.get(part.phase, _FIX_ON_THE_GPU))
        yield Diagnosis(severity, part.site, message, fix, saves_seconds=delay)


def _excess(seconds: Sequence[float], place: int) -> float:
    """Return how much longer one rank takes than the usual one."""
    return seconds[place] - statistics.median_low(seconds)


def _usual_delay(steps: Mapping[int, Sequence[OwnTime]], place: int, last_timed: int) -> float:
    """Return how late the rank usually is, or 0 unless it is late step after step."""
    delays = {number: _excess([sum(own.values()) for own in step], place) for number, step in steps.items()}
    usual = statistics.median_low(delays.values()) if delays else 0.0
    late_in = [number for number, delay in delays.items() if delay >= _PART_OF_USUAL * usual]
    # The other steps begin with an idle GPU, and so show a delay on the host that its queue would usually hide.
    return usual if usual >= _MIN_SECONDS and len(late_in) >= _MIN_STEPS and last_timed in late_in else 0.0


def _where(steps: Sequence[Sequence[OwnTime]], place: int) -> tuple[Part, float]:
    """Return the part in which the rank usually loses the most, and how much."""
    losses = {
        part: statistics.median_low(_excess([own.get(part, 0.0) for own in step], place) for step in steps)
        for part in dict.fromkeys(part for step in steps for part in step[place])
    }
    return max(losses.items(), key=lambda pair: pair[1])


RULE = Rule("straggling-rank", "speed", check)
