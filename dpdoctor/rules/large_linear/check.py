"""Linear layers cost more to copy between GPUs than splitting their work saves."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.advice.speed_code import wrap_rest_code
from dpdoctor.analysis.layers import weight_bytes
from dpdoctor.analysis.timeline import Change
from dpdoctor.analysis.usage import Usage, is_trained
from dpdoctor.record.trace import Layer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule, time_severity
from dpdoctor.strategies.dp.speed import left_out
from dpdoctor.strategies.dp.speed.estimate import FAST_HOST, Speed
from dpdoctor.units import counted, format_seconds, format_size


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    speed = evidence.speed
    if speed is None:
        return
    speed = speed.untuned()
    for usage in evidence.usages:
        if is_trained(usage.typical) and (diagnosis := _diagnose(evidence, usage, speed)):
            yield diagnosis


def _diagnose(evidence: Evidence, usage: Usage, speed: Speed) -> Diagnosis | None:
    fast = speed.under(FAST_HOST)

    def saving(group: list[Layer]) -> float:
        return speed.gpu_time_saved(left_out.without(speed.work, usage, group))

    group = max(left_out.candidates(usage), key=saving, default=None)
    severity = time_severity(saving(group), fast.data_parallel()) if group else None
    if group is None or severity is None:
        return None
    cure = left_out.on_one_gpu(usage, group)
    message = f"{_about_time(usage, speed, group)} {_about_memory(evidence, usage, cure)}"
    if fast.doing(left_out.without(speed.work, usage, group)).gain() < 1:
        message += " Even so, one GPU may be as fast."
    fix = wrap_rest_code(evidence.run, usage, group, left_out.rest_of(left_out.running_layers(usage), group))
    return Diagnosis(severity, usage.wrapper.site, message, fix, cure, saving(group), "estimated")


def _about_time(usage: Usage, speed: Speed, group: list[Layer]) -> str:
    every, size = usage.wrapper.layers, weight_bytes(group)
    largest = max(group, key=lambda layer: layer.parameter_bytes)
    others = f" and {counted(len(group) - 1, 'other layer')}" if len(group) > 1 else ""
    arithmetic = sum(layer.flops for layer in group) / max(sum(layer.flops for layer in every), 1)
    # Backward does twice the forward pass's arithmetic.
    saved = 3 * (speed.arithmetic(group) - speed.arithmetic(group, 1 / usage.replicas))
    return (
        f"{largest.type} `{largest.path}`{others}: {size / weight_bytes(every):.0%} of the weights "
        f"({format_size(size)}), but {arithmetic:.0%} of the arithmetic. Broadcasting the weights and reducing their "
        f"gradients takes about {format_seconds(2 * speed.link(size))} a step over {speed.costs.link.name}; "
        f"splitting their work saves {format_seconds(saved)}."
    )


def _about_memory(evidence: Evidence, usage: Usage, cure: Change) -> str:
    devices, peaks = evidence.run.devices, evidence.timeline.peaks(cure)
    other = evidence.timeline.place_of(usage.process, usage.typical.devices[-1])
    after = evidence.imbalance_of(peaks)
    text = (
        f"With them left out of the wrapper, GPU {devices[other].index} falls from "
        f"{format_size(devices[other].peak_allocated_bytes)} to about {format_size(peaks[other])}"
    )
    if after is None or after <= (evidence.run.imbalance or 0):
        return f"{text}."
    return f"{text}, so the imbalance rises to about {after:.1f}: allow for that in `dpdoctor check`."


RULE = Rule("large-linear", "speed", check)
