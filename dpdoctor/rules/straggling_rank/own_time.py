"""Splits each rank's measured step into its own work and its waiting in collectives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dpdoctor.analysis.phases import reported_as, training_steps
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import Span, Trace

# The first step has each rank's start-up. Later ones may take batches that the default run has fetched already.
_STEPS = range(2, 7)


class Part(NamedTuple):
    phase: str
    # The line of the phase. The rest of the loop has none, and is known by the line that it follows.
    site: Site | None


OwnTime = dict[Part, float]


def own_times(ranks: Sequence[Trace]) -> dict[int, list[OwnTime]]:
    """Return each rank's own time by part, for each step that every rank recorded with the same collectives."""
    by_step = [{spans[0].step: spans for spans in training_steps(trace) if spans} for trace in ranks]
    scripts = [_blocking_collectives_of_the_script(trace) for trace in ranks]
    found = {}
    for step in sorted(set(_STEPS).intersection(*by_step)):
        spans = [steps[step] for steps in by_step]
        meetings = {tuple(span.phase for span in own if span.collectives) for own in spans}
        if len(meetings) == 1 and meetings != {()}:
            found[step] = _own_times_in(spans, scripts)
    return found


def _blocking_collectives_of_the_script(trace: Trace) -> set[int]:
    log = trace.collectives.collectives if trace.collectives else []
    return {entry.index for entry in log if entry.purpose == "script" and entry.blocks}


def _own_times_in(step: Sequence[Sequence[Span]], scripts: Sequence[set[int]]) -> list[OwnTime]:
    times: list[OwnTime] = [defaultdict(float) for _ in step]
    # For each rank and each span with collectives: its own time since the last such span, and the span's remainder.
    meetings: list[list[tuple[float, Part, float]]] = [[] for _ in step]
    for own, spans, met, script in zip(times, step, meetings, scripts, strict=True):
        since, site = 0.0, None
        for span in spans:
            site = span.site or site
            part = Part(reported_as(span.phase), site)
            before = (span.seconds_before_collectives or 0.0) if span.collectives else span.seconds
            own[part] += before
            since += before
            if span.collectives:
                is_scripts = script.issuperset(span.collectives) and span.phase in ("loss", "other")
                met.append((since, part, span.seconds - before if is_scripts else 0.0))
                since = 0.0
    # What follows the script's own collective, such as logging a reduced loss, is the remainder less the wait.
    # The wait in a step's first collective is unknown, as the ranks' bookkeeping before it takes different times.
    for meeting in list(zip(*meetings, strict=True))[1:]:
        latest = max(arrival for arrival, _, _ in meeting)
        for own, (arrival, part, remainder) in zip(times, meeting, strict=True):
            own[part] += max(0.0, remainder - (latest - arrival))
    return times
