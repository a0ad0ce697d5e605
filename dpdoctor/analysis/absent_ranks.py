"""Gives the GPUs of ranks that did not run the figures of those that stand for them, and says what that leaves out."""

from __future__ import annotations

import dataclasses

from dpdoctor.analysis.collective_text import ranks_named
from dpdoctor.analysis.devices import with_repeats
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Trace
from dpdoctor.record.world import World


def worlds_of(run: Run) -> list[World]:
    """Return the view of each rank that ran in a job with absent ranks."""
    return [trace.world for trace in run.processes if trace.world]


def ranks_in(trace: Trace) -> int:
    """Return how many ranks the process stands for."""
    return len(trace.world.stands_for) if trace.world else 1


def fill_in_gpus(run: Run) -> None:
    """Give each absent rank's GPUs on this node its stand-in's figures.

    What the stand-in keeps on another rank's GPU counts once for each of them.
    """
    ranks = {trace.world.rank: (process, trace.world) for process, trace in enumerate(run.processes) if trace.world}
    for process, world in ranks.values():
        trace, first = run.processes[process], world.rank - world.rank % world.ranks_per_node
        absent = [rank - world.rank for rank in world.stands_for if world.rank < rank < first + world.ranks_per_node]
        own = _own_places(run, process)
        if trace.shifted_gpus:
            # `compare` gave each rank one of the wrapper's GPUs.
            place_of = {device.index: place for place, device in enumerate(run.devices)}
            own = [place_of[trace.shifted_gpus[world.rank]]]
            copies = {place_of[trace.shifted_gpus[world.rank + ahead]]: own[0] for ahead in absent}
        else:
            before = _own_places(run, ranks[world.rank - 1][0]) if world.rank - 1 in ranks else []
            stride = own[0] - before[0] if own and before else len(own)
            own = own if stride else []
            copies = {place + ahead * stride: place for ahead in absent for place in own}
        for place, device in enumerate(run.devices):
            if absent and place not in own and place not in copies and process in device.seen_as:
                run.devices[place] = with_repeats(device, run.processes, process, 1 + len(absent))
        for place, source in copies.items():
            if 0 <= place < len(run.devices):
                old = run.devices[place]
                kept = {name: getattr(old, name) for name in ("index", "uuid", "seen_as", "total_bytes", "limit_bytes")}
                run.devices[place] = dataclasses.replace(run.devices[source], **kept, same_as=source)
        if not trace.shifted_gpus and len(own) < len(trace.gpus) <= max(copies, default=0):
            run.notes.append(
                f"A node has {world.ranks_per_node} ranks and only {len(trace.gpus)} GPUs. Give more with --gpus."
            )


def _own_places(run: Run, process: int) -> list[int]:
    """Return the places of the GPUs that the process's model is on, or else of the one where it holds most."""
    trace = run.processes[process]
    own = {device for wrapper in trace.wrappers for device in wrapper.devices}
    own = own or {gpu.index for gpu in sorted(trace.gpus, key=lambda gpu: -gpu.peak_allocated_bytes)[:1]}
    return [place for place, device in enumerate(run.devices) if device.seen_as.get(process) in own]


def who_stands_for_whom(run: Run) -> list[str]:
    """Return the sentences that say which ranks ran and what the others' absence hides, or none if all ran."""
    worlds = worlds_of(run)
    if not worlds:
        return []
    size, running = worlds[0].size, sorted({rank for world in worlds for rank in world.running})
    if len(running) >= size:
        return ["Each node was simulated alone, so hangs and differences between the nodes were not checked."]
    others = {world.rank: [rank for rank in world.stands_for if rank not in running] for world in worlds}
    stand_ins = [f"rank {rank} stands for {ranks_named(ranks)}" for rank, ranks in others.items() if ranks]
    said = f"Of {size:,} ranks, {ranks_named(running)} ran" + (f": {', and '.join(stand_ins)}." if stand_ins else ".")
    return [
        f"{said} Whether the absent ranks would hang, diverge or get larger batches was not checked.",
        *(
            ["Ranks send to each other. If they are stages of a pipeline, the absent stages' peaks are not known."]
            if any(world.has_transfers for world in worlds)
            else []
        ),
    ]


def caveats_of(run: Run) -> list[str]:
    """Return what was made up for the absent ranks."""
    worlds = worlds_of(run)
    if not worlds or run.setup.strategy:
        return []
    said = ["In sums and gathers, an absent rank gave the values of the rank that stands for it."]
    if site := next((world.made_up_at for world in worlds if world.made_up_at), None):
        said.append(f"What an absent rank sends at {site.file}:{site.line} was made up.")
    if run.communication and run.communication.network_gbits and not run.setup.network:
        said.append(f"Times assume a network of {run.communication.network_gbits:,g} Gb/s a node. --network sets it.")
    return said


def all_ranks(traces: list[Trace]) -> str:
    """Return the words after "all" for a job's ranks, such as "4 ranks" or "2 ranks that ran"."""
    return f"{len(traces)} ranks" + " that ran" * any(trace.world for trace in traces)


def may_share_a_model(traces: list[Trace]) -> bool:
    """Return whether the only ranks that ran may be parts of one replica, which rightly get the same data."""
    return any(trace.world and (trace.world.has_subgroups or trace.world.has_transfers) for trace in traces)
