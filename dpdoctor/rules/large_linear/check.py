"""Linear layers cost more to copy between GPUs than splitting their work saves."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.layers import weight_bytes
from dpdoctor.analysis.timeline import Change
from dpdoctor.analysis.usage import Usage, is_trained, under_trainer
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Layer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule, time_severity
from dpdoctor.strategies.ddp.port import port_code
from dpdoctor.strategies.dp.speed import left_out
from dpdoctor.strategies.dp.speed.step import FAST_HOST, WEIGHT_PHASES, Step
from dpdoctor.units import counted, format_seconds, format_size

EXAMPLE = """\
net.body = torch.nn.DataParallel(net.body, device_ids={devices}, dim={dim})
model = net.cuda({devices[0]})"""


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    step = evidence.step
    for usage in evidence.usages:
        if step and is_trained(usage.typical) and (diagnosis := _diagnose(evidence, usage, step)):
            yield diagnosis


def _gpu_time_saved(step: Step, usage: Usage, group: list[Layer]) -> float:
    return step.gpu_time_saved(left_out.without(step, usage, group))


def best_left_out(step: Step, usage: Usage) -> list[Layer] | None:
    """Return the layers that gain most from running on one GPU."""
    return max(left_out.candidates(usage), key=lambda group: _gpu_time_saved(step, usage, group), default=None)


def _diagnose(evidence: Evidence, usage: Usage, step: Step) -> Diagnosis | None:
    group, busy = best_left_out(step, usage), step.untuned().under(FAST_HOST).busy_seconds
    severity = time_severity(_gpu_time_saved(step, usage, group), busy) if group else None
    if group is None or severity is None:
        return None
    what_if, fixed = left_out.on_one_gpu(usage, group), left_out.without(step, usage, group)
    message = f"{_about_time(usage, step, group)} {_about_memory(evidence, usage, what_if)}"
    if step.hides(fixed):
        message += " The host's work hides part of the copying, so the step gains less."
    if fixed.untuned().under(FAST_HOST).gain() < 1:
        message += " Even so, one GPU may be as fast."
    fix = _fix(evidence.run, usage, group)
    return Diagnosis(severity, usage.wrapper.site, message, fix, what_if, step.saving(fixed), "estimated")


def _about_time(usage: Usage, step: Step, group: list[Layer]) -> str:
    every, size = usage.wrapper.layers, weight_bytes(group)
    largest = max(group, key=lambda layer: layer.parameter_bytes)
    others = f" and {counted(len(group) - 1, 'other layer')}" if len(group) > 1 else ""
    arithmetic = sum(layer.flops for layer in group) / max(sum(layer.flops for layer in every), 1)
    calls = step.calls_of(usage)
    copying = sum(step.total(phase).link * step.share_of_bytes(phase, calls * size) for phase in WEIGHT_PHASES)
    saved = step.pace * calls * left_out.saved_by_splitting(step, usage, group)
    return (
        f"{largest.type} `{largest.path}`{others}: {size / weight_bytes(every):.0%} of the weights "
        f"({format_size(size)}), but {arithmetic:.0%} of the arithmetic. Broadcasting the weights and reducing their "
        f"gradients takes about {format_seconds(copying)} a step over {step.links.nccl_link.name}; "
        f"splitting their work saves {format_seconds(saved) if saved >= 1e-5 else 'next to nothing'}."
    )


def _about_memory(evidence: Evidence, usage: Usage, what_if: Change) -> str:
    devices, peaks = evidence.run.devices, evidence.timeline.peaks(what_if)
    other = evidence.timeline.place_of(usage.process, usage.typical.devices[-1])
    after = evidence.imbalance_of(peaks)
    text = (
        f"With them left out of the wrapper, GPU {devices[other].index} falls from "
        f"{format_size(devices[other].peak_allocated_bytes)} to about {format_size(peaks[other])}"
    )
    if after is None or after <= (evidence.run.imbalance or 0):
        return f"{text}."
    return f"{text}, so the imbalance rises to about {after:.1f}: allow for that in `dpdoctor check`."


def _fix(run: Run, usage: Usage, group: list[Layer]) -> str:
    wrapper = usage.wrapper
    if wrapper.kind != "DataParallel" or under_trainer(usage.trace):
        return f"# This wrapper takes the whole model. DDP sends no weights.\n{port_code(run, usage)}"
    rest = left_out.rest_of(left_out.running_layers(usage), group)
    if body := holder_of(rest, group):
        prose = f"Wrap only `{body}`"
    elif group[-1].gives_result and group[0].type == "Linear" and (head := holder_of(group, rest)):
        prose = f"Replace `{head}` with nn.Identity() and call it after the model. Wrap only what remains"
    else:
        paths = ", ".join(f"`{layer.path}`" for layer in group)
        prose = f"Put all of {wrapper.module_type} but {paths} in one submodule, and wrap only that"
    prose += (
        f", in place of the whole model{at(wrapper.site)}. No wrapper may remain around the whole. Move the other "
        "layers' inputs to the GPU. Checkpoint keys change. For a model `net` with that part in `net.body`:"
    )
    return f"{comment(prose)}\n{EXAMPLE.format(devices=wrapper.devices, dim=wrapper.dim)}"


def holder_of(layers: list[Layer], others: list[Layer]) -> str | None:
    """Return the outermost module that was called, and has all of these layers and none of the others."""
    common = set.intersection(*(set(layer.called_within) for layer in layers))
    return min(common.difference(*(layer.called_within for layer in others)), key=len, default=None)


RULE = Rule("large-linear", "speed", check)
