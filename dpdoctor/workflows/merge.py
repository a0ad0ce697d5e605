"""Joins the runs that the nodes of one job saved."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from dpdoctor.analysis.devices import imbalance
from dpdoctor.analysis.phases import summarise_phases
from dpdoctor.errors import BadInput
from dpdoctor.record.run import Run
from dpdoctor.rules.engine import diagnose

_ENDINGS = ("obstructed", "failed", "timed-out", "interrupted", "stopped", "finished")


def merge_nodes(runs: Sequence[Run]) -> Run:
    ranks = [[trace.rank for trace in run.processes if trace.rank is not None] for run in runs]
    every = [rank for on_node in ranks for rank in on_node]
    way_out = "Only the nodes of one DDP job can be merged; show other runs one at a time."
    if not all(ranks):
        raise BadInput("One of these runs has no DDP rank.", way_out)
    if len(set(every)) < len(every):
        raise BadInput(f"Rank {Counter(every).most_common(1)[0][0]} is in more than one of these runs.", way_out)
    if len({run.backend for run in runs}) > 1:
        raise BadInput("Some of these runs were measured and some predicted.", way_out)
    runs = [run for _, run in sorted(zip(map(min, ranks), runs, strict=True), key=lambda pair: pair[0])]

    script = min((run.script for run in runs), key=lambda script: _ENDINGS.index(script.ending))
    merged = Run(runs[0].format, runs[0].backend, script, runs[0].setup, max(run.steps for run in runs))
    hosts = [run.processes[0].host for run in runs]
    for node, run in enumerate(runs):
        # Containers, and nodes on one machine, can share a host name.
        host = hosts[node] if hosts.count(hosts[node]) == 1 else f"{hosts[node]}/{node}"
        first = len(merged.processes)
        merged.processes += [dataclasses.replace(trace, host=host) for trace in run.processes]
        merged.devices += [
            dataclasses.replace(
                device, host=host, seen_as={first + process: i for process, i in device.seen_as.items()}
            )
            for device in run.devices
        ]
        merged.notes += [note for note in run.notes if note not in merged.notes]
        merged.excerpts += [excerpt for excerpt in run.excerpts if excerpt not in merged.excerpts]
        merged.diverted_writes += run.diverted_writes
    merged.imbalance = imbalance([d.peak_allocated_bytes for d in merged.devices], [d.in_job for d in merged.devices])
    merged.phases = summarise_phases(merged)
    diagnose(merged)
    return merged
