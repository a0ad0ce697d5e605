"""Forward passes build graphs that no backward pass uses."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.memory.graphs import UnusedGraphs, unused_graphs, without_graphs
from dpdoctor.analysis.timeline import Blocks
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import Trace
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.units import format_size

_MAX_FRAMES = 4

EXAMPLE = """\
with torch.no_grad():
    outputs = model(inputs)"""


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    run, timeline = evidence.run, evidence.timeline
    unused = {process: found for process, trace in enumerate(run.processes) if (found := unused_graphs(trace))}
    if not unused:
        return

    def what_if(blocks: Blocks) -> Blocks:
        for process, found in unused.items():
            blocks = without_graphs(blocks, process, run.processes[process], {graphs.call for graphs in found})
        return blocks

    severity = evidence.memory_severity(timeline.saving(what_if))
    if severity is None:
        return
    process, found = next(iter(unused.items()))
    mine = timeline.blocks[(timeline.blocks["process"] == process) & (timeline.blocks["category"] == "activation")]
    made = mine.groupby("call")["size"].sum()

    def size_at(site: Site | None) -> float:
        return float(sum(made.get(graphs.call, 0) for graphs in found if graphs.site == site))

    sites = sorted(dict.fromkeys(graphs.site for graphs in found), key=size_at, reverse=True)[:3]
    here = [graphs for graphs in found if graphs.site == sites[0]]
    passes = sum(graphs.passes for graphs in here)
    message = (
        f"{passes} forward pass{'' if passes == 1 else 'es'} from this line built a graph that no backward pass used, "
        f"with up to {format_size(size_at(sites[0]) / passes)} of activations in each. They stay for as long as the "
        "result does, or any total that it was added to."
    )
    if here[0].training is False:
        message += " eval() does not turn gradients off."
    yield Diagnosis(severity, sites[0], message, _fix(run.processes[process], found, sites), what_if)


def _fix(trace: Trace, found: list[UnusedGraphs], sites: list[Site | None]) -> str:
    stacks = {call.id: call.stack for call in trace.all_calls}
    routes = {graphs.site: stacks[graphs.call][:_MAX_FRAMES] for graphs in found}
    where = "; and".join(", called".join(map(at, routes[site] or [site])) for site in sites if site) or " by a library"
    prose = (
        f"The passes are made{where}. Turn gradients off around the code that asks for them, such as a validation loop "
        "or the call of a teacher. Never do so around a line that training also runs, such as one inside a forward or "
        "a shared function: its layers would stop learning, with no error. Go out to the caller that only these passes "
        "have. For a `model` whose outputs no loss trains on:"
    )
    return f"{comment(prose)}\n{EXAMPLE}"


RULE = Rule("validation-with-gradients", "memory", check)
