"""DDP ranks keep tensors, or a CUDA context, on another rank's GPU."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.memory.checkpoints import loaded_to_host
from dpdoctor.analysis.timeline import NEVER, Blocks, Change, freed_by
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.record.basics import Site
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.checkpoint_kept_on_gpu.check import load_on_host
from dpdoctor.strategies.ddp.port import SET_DEVICE
from dpdoctor.strategies.ddp.ranks import on_other_ranks_gpus, own_devices
from dpdoctor.strategies.dp.memory.room import peak_of
from dpdoctor.units import counted, format_size

_Own = dict[int, list[int]]


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    blocks, own = evidence.timeline.blocks, own_devices(evidence.run, evidence.timeline)
    stray = blocks[on_other_ranks_gpus(blocks, own)]
    is_loaded = stray["category"] == "checkpoint"
    for _, group in stray[is_loaded].groupby(["file", "line"]):
        site = _site(group)
        fix = load_on_host(site)
        yield from _diagnose(
            evidence, group, "torch.load puts tensors back where they were saved from", fix, loaded_to_host(site)
        )
    if len(rest := stray[~is_loaded]):
        cause = "A rank uses GPU 0 until it calls set_device, and wherever the script names that GPU"
        yield from _diagnose(evidence, rest, cause, _set_device(_site(rest)), _on_own_gpu(own))
    if stray.empty:
        yield from _contexts(evidence, own)


def _site(blocks: Blocks) -> Site:
    """The line that put most there, among those before training if there are any: the rest follows from them."""
    early = blocks[blocks["step"] == 0]
    sizes = (early if len(early) else blocks).groupby(["file", "line"])["size"].sum().reset_index()
    largest = sizes.nlargest(1, "size").iloc[0]
    return Site(largest["file"], int(largest["line"]))


def _on_own_gpu(own: _Own) -> Change:
    def change(blocks: Blocks) -> Blocks:
        own_device = blocks["process"].map({process: devices[0] for process, devices in own.items()})
        moving = on_other_ranks_gpus(blocks, own) & (blocks["category"] != "checkpoint")
        # What a rank fetched from the other GPU it now has at hand.
        fetched = blocks["from_peer"] & blocks["process"].isin(blocks.loc[moving, "process"]) & ~moving
        return blocks.assign(device=blocks["device"].mask(moving, own_device).astype(int))[~fetched]

    return change


def _like_with_like(what_if: Change, evidence: Evidence, device: int) -> Change:
    """On real GPUs, chance decides which ranks still hold their first bucket in the second step.

    If this GPU's own rank was lucky, the other ranks' bad luck must not eat into the saving.
    """
    run = evidence.run
    owners = [process for process, own in own_devices(run, evidence.timeline).items() if device in own]
    peak_ticks = {process: run.processes[process].gpus[device].peak_tick for process in owners}

    def change(blocks: Blocks) -> Blocks:
        blocks = what_if(blocks)
        buckets = blocks["category"] == "ddp-bucket"
        rebuilt = blocks["process"].map(blocks[buckets & (blocks["step"] == 2)].groupby("process")["born"].min())
        lingering = buckets & (blocks["born"] < rebuilt) & blocks["died"].between(rebuilt, NEVER - 1)
        in_the_peak = lingering & (blocks["died"] > blocks["process"].map(peak_ticks).astype(float))
        return blocks if in_the_peak.any() else freed_by(blocks, lingering, rebuilt)

    return change


def _context_bytes(evidence: Evidence) -> int:
    return MODELS[evidence.run.setup.gpu_model].context_bytes


def _diagnose(evidence: Evidence, stray: Blocks, cause: str, fix: str, what_if: Change) -> Iterator[Diagnosis]:
    stray = max((group for _, group in stray.groupby("device")), key=lambda group: group["size"].sum())
    held = [peak_of(group) for _, group in stray.groupby("process")]
    what_if = _like_with_like(what_if, evidence, int(stray["device"].iloc[0]))
    contexts = len(held) * _context_bytes(evidence)
    severity = evidence.memory_severity(max(0, evidence.timeline.saving(what_if)) + contexts) or "note"
    device = evidence.device(int(stray["process"].iloc[0]), int(stray["device"].iloc[0]))
    message = (
        f"GPU {device.index} holds {format_size(sum(held))} for {counted(len(held), 'other rank')}, and their CUDA "
        f"contexts, about {format_size(contexts)} more that the peak does not include. {cause}."
    )
    yield Diagnosis(severity, _site(stray), message, fix, what_if)


def _contexts(evidence: Evidence, own: _Own) -> Iterator[Diagnosis]:
    traces = evidence.run.processes
    # Where every rank claims a context everywhere, the devices share one and the answer means nothing.
    if all(len(traces[process].contexts) == len(traces[process].gpus) for process in own):
        return
    taken = {device for devices in own.values() for device in devices}
    visits = [(p, device) for p in own for device in traces[p].contexts if device in taken and device not in own[p]]
    if not visits:
        return
    size = len(visits) * _context_bytes(evidence)
    message = (
        f"{counted(len({process for process, _ in visits}), 'other rank')} opened a CUDA context on GPU "
        f"{evidence.device(*visits[0]).index}, about {format_size(size)} in all, which the peak does not include. "
        "Any use of CUDA before set_device does that, and so does barrier()."
    )
    site = traces[visits[0][0]].wrappers[0].site
    fix = _set_device(None)
    yield Diagnosis(evidence.memory_severity(size) or "note", site, message, fix, basis="estimated")


def _set_device(site: Site | None) -> str:
    before = f", and so before the line{at(site)}" if site else ""
    prose = (
        f"Choose the rank's GPU before anything uses one{before}. After it, write "
        '"cuda" for "cuda:0". Under mp.spawn, give set_device the rank. Under torchrun:'
    )
    return f"{comment(prose)}\n{SET_DEVICE}"


RULE = Rule("ranks-use-gpu0", "memory", check)
