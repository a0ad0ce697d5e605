"""The job does not fit, or nearly, and activations are most of the peak."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from dpdoctor.analysis.batch import rows_on_a_gpu
from dpdoctor.analysis.devices import gpu_label, room_on
from dpdoctor.analysis.endings import is_cut_short
from dpdoctor.analysis.fix_text import comment
from dpdoctor.analysis.headroom import fullest
from dpdoctor.analysis.timeline import Change
from dpdoctor.analysis.usage import under_trainer
from dpdoctor.changes import estimates
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Device, Run, Severity
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.dp.memory.room import SAFELY_FULL
from dpdoctor.units import format_size

_KEPT = ("activation", "loss")
_MAX_LINES = 3
# These findings give another way out, whatever their fix frees of the highest peak.
_DECIDED_BY = ("model-too-large", "unequal-gpus")


class _Option(NamedTuple):
    prose: str
    change: Change


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    run = evidence.run
    if not run.highest_peak:
        return
    device = fullest(run)
    peak, room = device.peak_allocated_bytes, room_on(device)
    total = sum(row.bytes for row in device.at_peak if row.category in (*_KEPT, "backward-temporary"))
    if device.peak_stage != "training" or total <= peak / 2 or _has_another_way_out(run, peak, room):
        return
    if not (run.met_out_of_memory or peak > SAFELY_FULL * room):
        return
    lines: Counter[Site] = Counter()
    for row in device.at_peak:
        if row.category in _KEPT and row.file and row.line:
            lines[Site(row.file, row.line)] += row.bytes
    # On real GPUs the record ends where memory ran out, so the step's need is not known.
    is_partial = not device.needed_bytes and any(map(is_cut_short, run.processes))
    what = "held when memory ran out" if is_partial else f"needs, where it has {format_size(room)}"
    message = f"Activations are {format_size(total)} of the {format_size(peak)} that {gpu_label(run, device)} {what}."
    if held := [f"{site.file}:{site.line} ({format_size(size)})" for site, size in lines.most_common(_MAX_LINES)]:
        message += f" Most are kept by {', '.join(held)}."

    def peak_with(option: _Option) -> int:
        return evidence.timeline.peaks(option.change)[run.devices.index(device)]

    options = [option for option in _options(evidence, device, is_partial) if peak_with(option) < 0.95 * peak]
    options.sort(key=lambda option: max(peak_with(option), SAFELY_FULL * room))
    said = [f"{found.prose}: {_outcome(peak_with(found), peak, room, is_partial)}." for found in options]
    fix = "\n".join(map(comment, [*said, "`dpdoctor plan` tries such changes together, and writes the patch."]))
    what_if = options[0].change if options and not is_partial else None
    severity: Severity = "warning" if run.met_out_of_memory else "note"
    yield Diagnosis(severity, max(lines, key=lines.__getitem__, default=None), message, fix, what_if, basis="estimated")


def _has_another_way_out(run: Run, peak: int, room: int) -> bool:
    return any(
        found.rule in _DECIDED_BY or (found.saves_bytes and peak - found.saves_bytes <= SAFELY_FULL * room)
        for found in (*run.findings, *run.silenced)
        if found.severity != "note"
    )


def _outcome(new: int, peak: int, room: int, is_partial: bool) -> str:
    if is_partial:
        return f"frees about {format_size(peak - new)} of that"
    return f"about {format_size(new)}" + ", which fits" * (new <= SAFELY_FULL * room)


def _options(evidence: Evidence, device: Device, is_partial: bool) -> Iterator[_Option]:
    run = evidence.run
    has_trainer = any(map(under_trainer, run.processes))
    if not _computes_in_half(run):
        # DataParallel's replicas compute in float16 whatever type autocast is given.
        is_bf16 = estimates.has_bf16(run) and not evidence.usages
        how = "torch.autocast to bfloat16" if is_bf16 else "torch.autocast to float16, and a GradScaler"
        how = f"{'bf16' if is_bf16 else 'fp16'}=True" if has_trainer else how
        yield _Option(f"Mixed precision ({how})", estimates.in_half_precision(run))
    if not _recomputes(run):
        how = "gradient_checkpointing=True" if has_trainer else "torch.utils.checkpoint, if the model has many blocks"
        yield _Option(f"Activation checkpointing ({how})", estimates.checkpointed(run))
    count, rows, place = 2, rows_on_a_gpu(run), run.devices.index(device)
    while 2 * count <= rows and not is_partial:
        if evidence.timeline.peaks(estimates.accumulated(run, count))[place] <= SAFELY_FULL * room_on(device):
            break
        count *= 2
    if count <= rows:
        how = f" (gradient_accumulation_steps times {count}, and the batch divided by it)" * has_trainer
        yield _Option(f"Accumulating gradients over {count} parts of a batch{how}", estimates.accumulated(run, count))


def _computes_in_half(run: Run) -> bool:
    layers = (layer for trace in run.processes for wrapper in trace.wrappers for layer in wrapper.layers)
    shapes = (block.shape for trace in run.processes for block in trace.blocks if block.stage == "training")
    return any(layer.precision == "half" for layer in layers) or any("float16" in s.dtype for s in shapes if s)


def _recomputes(run: Run) -> bool:
    """Return whether a line that makes tensors in a forward pass makes some in a backward pass too."""
    for trace in run.processes:
        starts = {span.site for span in trace.spans if span.phase == "backward"}
        again = {block.site for block in trace.blocks if block.phase == "backward" and block.site} - starts
        if any(block.site in again for block in trace.blocks if block.phase != "backward"):
            return True
    return False


RULE = Rule("activations-dominate", "memory", check, runs_last=True)
