"""Joins the runs that the nodes of one job saved."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from dpdoctor.analysis.communication import summarize_communication
from dpdoctor.analysis.devices import imbalance
from dpdoctor.analysis.phases import summarize_phases
from dpdoctor.errors import BadInput
from dpdoctor.record.limits import MAX_GPUS_IN_A_RUN
from dpdoctor.record.run import Run
from dpdoctor.record.writes import GuardTier
from dpdoctor.rules.engine import diagnose

# The job's ending is the first of these that any node had.
_ENDINGS = ("obstructed", "failed", "hung", "timed-out", "interrupted", "stopped", "finished")


def merge_nodes(runs: Sequence[Run]) -> Run:
    _check_one_job(runs)
    runs = sorted(runs, key=lambda run: min(_ranks(run)))
    script = min((run.script for run in runs), key=lambda script: _ENDINGS.index(script.ending))
    merged = Run(runs[0].format, runs[0].backend, script, runs[0].setup, max(run.steps for run in runs))
    runs_on = Counter(host for run in runs for host in _hosts(run))
    for node, run in enumerate(runs):
        # Containers, and nodes on one machine, can share a host name.
        names = {host: host if runs_on[host] == 1 else f"{host}/{node}" for host in _hosts(run)}
        first = len(merged.processes)
        merged.processes += [dataclasses.replace(trace, host=names[trace.host]) for trace in run.processes]
        merged.devices += [
            dataclasses.replace(
                device,
                host=names[device.host],
                seen_as={first + process: index for process, index in device.seen_as.items()},
                repeats={first + process: times for process, times in device.repeats.items()},
                same_as=None if device.same_as is None else len(merged.devices) + device.same_as,
            )
            for device in run.devices
        ]
        merged.notes += [note for note in run.notes if note not in merged.notes]
        merged.excerpts += [excerpt for excerpt in run.excerpts if excerpt not in merged.excerpts]
        merged.stand_ins += [found for found in run.stand_ins if found not in merged.stand_ins]
        merged.diverted_writes += run.diverted_writes
        merged.refused_commands += run.refused_commands
        merged.held_uploads += run.held_uploads
        merged.downloads += run.downloads
    weakest = max((run.setup.guard for run in runs), key=[*get_args(GuardTier), None].index)
    merged.setup = dataclasses.replace(merged.setup, guard=weakest)
    merged.imbalance = imbalance([d.peak_allocated_bytes for d in merged.devices], [d.in_job for d in merged.devices])
    merged.phases = summarize_phases(merged)
    merged.communication = summarize_communication(merged)
    diagnose(merged)
    return merged


def _ranks(run: Run) -> list[int]:
    return [trace.rank for trace in run.processes if trace.rank is not None]


def _hosts(run: Run) -> set[str]:
    """Return the run's host names. A run that was itself merged has several."""
    return {trace.host for trace in run.processes} | {device.host for device in run.devices}


def _check_one_job(runs: Sequence[Run]) -> None:
    way_out = "Only the nodes of one DDP job can be merged; show other runs one at a time."
    if not all(map(_ranks, runs)):
        raise BadInput("One of these runs has no DDP rank.", way_out)
    ((rank, times),) = Counter(rank for run in runs for rank in _ranks(run)).most_common(1)
    if times > 1:
        raise BadInput(f"Rank {rank} is in more than one of these runs.", way_out)
    if len({run.backend for run in runs}) > 1:
        raise BadInput("Some of these runs were measured and some predicted.", way_out)
    if (gpus := sum(len(run.devices) for run in runs)) > MAX_GPUS_IN_A_RUN:
        raise BadInput(f"These runs have {gpus:,} GPUs, and the limit is {MAX_GPUS_IN_A_RUN:,}.", "Merge fewer nodes.")
