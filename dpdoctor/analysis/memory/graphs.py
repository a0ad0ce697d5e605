"""Finds forward passes whose graphs no backward pass used, and what they would hold without them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpdoctor.analysis.timeline import NEVER, Blocks, freed_by
from dpdoctor.analysis.usage import is_trained, site_of_call
from dpdoctor.record.basics import Site
from dpdoctor.record.run import died_of_memory
from dpdoctor.record.trace import Trace

_IN_A_PASS = ("scatter", "replicate", "apply", "gather", "forward", "buckets")
# Smaller blocks are a layer's statistics or masks, and not its output.
_MIN_SHARE_OF_AN_OUTPUT = 1 / 8


class UnusedGraphs(NamedTuple):
    """A `Call`, or all the passes of a `DirectCall`."""

    call: int
    site: Site | None
    passes: int
    training: bool | None


def unused_graphs(trace: Trace) -> list[UnusedGraphs]:
    found = [
        UnusedGraphs(call.id, call.site, 1, call.training)
        for call in trace.calls
        if any(output.requires_grad for output in call.outputs) and not is_trained(call)
    ]
    found += [
        UnusedGraphs(call.id, site_of_call(trace, call.id), call.graphs, call.training)
        for call in trace.direct_calls
        if call.graphs and not call.graphs_used
    ]
    if trace.error is None and trace.ending != "running":
        return found
    last_step = trace.spans[-1].step if trace.spans else 0
    earlier = {span.call for span in trace.spans if span.step < last_step}
    passes = Counter(graphs.site for graphs in found for _ in range(graphs.passes))
    trained = {call.site for call in trace.calls if is_trained(call)}
    trained |= {site_of_call(trace, call.id) for call in trace.direct_calls if call.graphs_used}

    def was_never_to_be_used(graphs: UnusedGraphs) -> bool:
        """Return whether the graph was not meant for a backward pass, which in a step cut short may have been next."""
        looks_like_validation = graphs.training is False or bool(trained and graphs.site not in trained)
        return graphs.call in earlier or (looks_like_validation and (passes[graphs.site] > 1 or died_of_memory(trace)))

    return list(filter(was_never_to_be_used, found))


def ends_of_passes(trace: Trace, calls: Collection[int]) -> list[int]:
    return [
        span.end
        for span, following in itertools.pairwise([*trace.spans, None])
        if span and span.call in calls and span.phase in _IN_A_PASS
        and (following is None or following.phase not in _IN_A_PASS)
    ]  # fmt: skip


def without_graphs(blocks: Blocks, process: int, trace: Trace, calls: Collection[int]) -> Blocks:
    """Return the blocks without these graphs: each output and each result is freed once the next is made."""
    ends = np.array([*ends_of_passes(trace, calls), NEVER, NEVER])
    mine = (blocks["process"] == process) & blocks["call"].isin(list(calls))
    place = np.searchsorted(ends, blocks["born"].to_numpy())
    inside = mine & blocks["category"].isin(["activation", "replica", "input"]) & blocks["phase"].isin(_IN_A_PASS)
    results = mine & blocks["category"].isin(["gathered-output", "loss"])
    is_late = (blocks["phase"] == "gather").to_numpy()
    blocks = freed_by(blocks, inside, pd.Series(ends[place], blocks.index))
    blocks = freed_by(blocks, results, pd.Series(ends[place + is_late], blocks.index))
    deaths = pd.Series(NEVER, blocks.index)
    for _, made in blocks[inside & (blocks["category"] == "activation")].groupby("device"):
        outputs = np.sort(made.loc[made["size"] >= made["size"].max() * _MIN_SHARE_OF_AN_OUTPUT, "born"].to_numpy())
        deaths[made.index] = np.append(outputs, NEVER)[np.searchsorted(outputs, made["born"], "right")] + 0.5
    return freed_by(blocks, inside, deaths)
