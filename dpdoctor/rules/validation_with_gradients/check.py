"""Forward passes build graphs that no backward pass uses."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Iterator

from dpdoctor.analysis.advice.statements import statement_at
from dpdoctor.analysis.memory.graphs import UnusedGraphs, training_sites, unused_graphs, without_graphs
from dpdoctor.analysis.timeline import Blocks
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Trace
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.units import format_size


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    run, timeline = evidence.run, evidence.timeline
    unused = {process: found for process, trace in enumerate(run.processes) if (found := unused_graphs(trace))}
    if not unused:
        return

    def cure(blocks: Blocks) -> Blocks:
        for process, found in unused.items():
            blocks = without_graphs(blocks, process, run.processes[process], {graphs.call for graphs in found})
        return blocks

    severity = evidence.memory_severity(timeline.saving(cure))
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
    fix = "\n".join(_fix(run, run.processes[process], site, found) for site in sites)
    yield Diagnosis(severity, sites[0], message, fix, cure)


def _fix(run: Run, trace: Trace, site: Site | None, found: list[UnusedGraphs]) -> str:
    statement = statement_at(run, site)
    if site is None or statement is None:
        return "with torch.no_grad():\n    ...  # these passes"
    if site in training_sites(trace):
        which = "in eval mode" if all(g.training is False for g in found if g.site == site) else "with no backward()"
        return (
            f"# Training runs line {site.line} too, so go out to the loop that reaches it {which}.\n"
            "with torch.no_grad():\n    ...  # that loop"
        )
    return f"# line {site.line}\nwith torch.no_grad():\n{textwrap.indent(ast.unparse(statement), '    ')}"


RULE = Rule("validation-with-gradients", "memory", check)
