"""Finds how much a steady step communicates, and how much of that no kernel hides."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence

from dpdoctor.analysis.phases import lead_process, reported_steps
from dpdoctor.hardware.gpus import DEFAULT_MODEL, MODELS
from dpdoctor.hardware.links import LINKS, Links
from dpdoctor.record.collectives import POINT_TO_POINT
from dpdoctor.record.run import Communication, Run
from dpdoctor.record.trace import Span, Trace


def links_of(run: Run, trace: Trace) -> Links:
    """Return the links behind this process's estimates."""
    gpu, nccl = MODELS.get(run.setup.gpu_model, MODELS[DEFAULT_MODEL]), trace.observations.nccl
    ranks_per_node = trace.world.ranks_per_node if trace.world else nccl.ranks_per_node
    ranks = max((len(group.ranks) for group in trace.collectives.groups), default=1) if trace.collectives else 1
    # A job on one node stays there, also in a what-if with more GPUs.
    ranks_per_node = ranks_per_node if ranks > (ranks_per_node or ranks) else None
    link = LINKS.get(run.setup.link, LINKS[gpu.link])
    return Links(gpu, link, ranks_per_node, run.setup.network, nccl.p2p_disabled, run.setup.calibration)


def network_of(links: Links) -> float | None:
    """Return each node's network in Gb/s, or None if the job has one node."""
    return links.ranks_per_node and links.node_gbits


def route(link: str, network_gbits: float | None) -> str:
    """Return the words after "over" for what collectives cross."""
    return f"{link} and a network of {network_gbits:,g} Gb/s a node" if network_gbits else link


def summarize_communication(run: Run) -> Communication | None:
    """Return the lead process's communication, or None if its step has none that was seen."""
    if not run.phases:
        return None
    trace = lead_process(run)
    steps = reported_steps(trace)
    found = Communication(*_collectives(trace, steps))
    total: dict[int, float] = defaultdict(float)
    exposed: dict[int, float] = defaultdict(float)
    for device, work in (item for spans in steps for span in spans for item in (span.work or {}).items()):
        total[device] += work.link / len(steps)
        exposed[device] += (work.link - work.hidden) / len(steps)
    if any(total.values()):
        device, links = max(total, key=total.__getitem__), links_of(run, trace)
        found.seconds, found.exposed_seconds = total[device], min(max(exposed[device], 0.0), total[device])
        found.link, found.network_gbits = links.nccl_link.name, network_of(links)
    return found if found.collectives or found.seconds else None


def _collectives(trace: Trace, steps: Sequence[Sequence[Span]]) -> tuple[float, int]:
    """Return the mean number of collectives in a step, and of their bytes."""
    if trace.collectives is None:
        return 0.0, 0
    groups, by_index = trace.collectives.groups, {entry.index: entry for entry in trace.collectives.collectives}
    issued = [[index for span in spans for index in span.collectives] for spans in steps]
    # A long run's log lacks its middle.
    logged = [[by_index[index] for index in indices] for indices in issued if by_index.keys() >= set(indices)]
    sizes = [
        [x.bytes or 0 for x in entries if x.kind not in ("new_group", *POINT_TO_POINT) and groups[x.group].ranks[1:]]
        for entries in logged
    ] or [[]]
    return statistics.fmean(map(len, sizes)), round(statistics.fmean(map(sum, sizes)))
