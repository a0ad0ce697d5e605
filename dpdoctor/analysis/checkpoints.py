"""Tensors that `torch.load` put on a GPU, and ranks' tensors on GPUs that are not their own."""

from __future__ import annotations

import ast

import pandas as pd

from dpdoctor.analysis import names
from dpdoctor.analysis.timeline import Blocks, Timeline
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run


def loaded_at(blocks: Blocks, site: Site) -> pd.Series[bool]:
    """What became a parameter or an optimizer's state has that category, and is needed."""
    return (blocks["category"] == "checkpoint") & (blocks["file"] == site.file) & (blocks["line"] == site.line)


def own_devices(run: Run, timeline: Timeline) -> dict[int, list[int]]:
    """By process, for DDP ranks. Ranks that all built their model on one GPU were meant to have one each."""
    ranks = {
        process: sorted({d for w in trace.wrappers if w.kind == "DistributedDataParallel" for d in w.devices})
        for process, trace in enumerate(run.processes)
    }
    ranks = {process: devices for process, devices in ranks.items() if devices}
    places = {timeline.place_of(process, device) for process, devices in ranks.items() for device in devices}
    if len(places) == 1 and all(len(run.processes[process].gpus) >= len(ranks) > 1 for process in ranks):
        return {process: [device] for device, process in enumerate(ranks)}
    return ranks


def strays(blocks: Blocks, own: dict[int, list[int]]) -> pd.Series[bool]:
    """A GPU that no rank calls its own may be used on purpose, as for a teacher model."""
    taken = [device for devices in own.values() for device in devices]
    found = pd.Series(False, blocks.index)
    for process, devices in own.items():
        found |= (blocks["process"] == process) & blocks["device"].isin(taken) & ~blocks["device"].isin(devices)
    return found


def load_on_host(run: Run, site: Site) -> str:
    """The line's statement, with `map_location="cpu"`."""
    statement = names.statement_at(run, site)
    loads = [call for call in names.calls_in(statement) if ast.unparse(call.func) in ("torch.load", "load")]
    if statement is None or not loads:
        return f'# line {site.line}: have it load to the host\ntorch.load(..., map_location="cpu")'
    for call in loads:
        others = [keyword for keyword in call.keywords if keyword.arg != "map_location"]
        call.args, call.keywords = call.args[:1], [ast.keyword("map_location", ast.Constant("cpu")), *others]
    return f"# line {site.line}\n{ast.unparse(statement)}"
