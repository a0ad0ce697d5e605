"""A checkpoint stays on the GPU after it has been loaded."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.memory.checkpoints import loaded_at, loaded_to_host
from dpdoctor.analysis.timeline import NEVER, Blocks
from dpdoctor.record.basics import Site
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.ddp.ranks import on_other_ranks_gpus, own_devices
from dpdoctor.units import counted, format_size


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    run, blocks = evidence.run, evidence.timeline.blocks
    loaded = blocks[blocks["category"] == "checkpoint"]
    for site in sorted({Site(file, line) for file, line in zip(loaded["file"], loaded["line"], strict=True)}):
        here = loaded_at(blocks, site)
        # `ranks-use-gpu0` takes every copy from such a line.
        if (here & on_other_ranks_gpus(blocks, own_devices(run, evidence.timeline))).any():
            continue
        kept = _alive_in_a_pass(evidence, blocks[here])
        weights = blocks.loc[blocks["category"].isin(["parameter", "buffer"]), "requested"]
        if kept.loc[kept["requested"].isin(weights), "size"].sum() <= kept["size"].sum() / 2:
            continue
        what_if = loaded_to_host(site)
        severity = evidence.memory_severity(evidence.timeline.saving(what_if))
        if severity is None:
            continue
        fullest = max((group for _, group in kept.groupby(["process", "device"])), key=lambda g: g["size"].sum())
        device = evidence.device(int(fullest["process"].iloc[0]), int(fullest["device"].iloc[0]))
        message = (
            f"torch.load put {counted(len(fullest), 'tensor')} ({format_size(fullest['size'].sum())}) on GPU "
            f"{device.index}, and they are still there during training, beside the weights that were copied from them."
        )
        yield Diagnosis(severity, site, message, load_on_host(site), what_if)


def load_on_host(site: Site) -> str:
    """Return the fix for a checkpoint that this line loads onto a GPU."""
    return comment(
        f'Give torch.load{at(site)} map_location="cpu". load_state_dict copies the weights to the GPU; move any other '
        "tensor that the script takes from the checkpoint."
    )


def _alive_in_a_pass(evidence: Evidence, loaded: Blocks) -> Blocks:
    def next_pass(process: int, born: float) -> float:
        return next((start for start in starts[process] if start > born), NEVER)

    starts = [
        [span.start for span in trace.spans if span.phase in ("apply", "forward", "backward")]
        for trace in evidence.run.processes
    ]
    return loaded[loaded["died"] > list(map(next_pass, loaded["process"], loaded["born"]))]


RULE = Rule("checkpoint-kept-on-gpu", "memory", check)
