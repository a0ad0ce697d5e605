"""Frozen weights are sent to every GPU, given zero gradients and reduced, in every step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dpdoctor.analysis.advice.speed_code import buffers_code
from dpdoctor.analysis.layers import frozen_bytes
from dpdoctor.analysis.timeline import Blocks, Change, scaled
from dpdoctor.analysis.usage import Usage, is_trained
from dpdoctor.record.run import Severity
from dpdoctor.record.trace import Layer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule, time_severity
from dpdoctor.strategies.dp.speed.estimate import FAST_HOST
from dpdoctor.strategies.dp.speed.workload import Pass
from dpdoctor.units import MIB, counted, format_seconds, format_size

_LEAST_BYTES = 8 * MIB


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    speed = evidence.speed
    if speed is None:
        return
    speed = speed.untuned()
    for usage in filter(lambda usage: is_trained(usage.typical), evidence.usages):
        layers = [layer for layer in usage.wrapper.layers if layer.frozen_bytes]
        frozen = frozen_bytes(layers)
        if frozen < _LEAST_BYTES:
            continue
        fast, cured = speed.under(FAST_HOST), speed.work.changed(_as_buffers, usage)
        saving, cure = speed.gpu_time_saved(cured), _without_zeros(usage, frozen)
        freed = evidence.timeline.saving(cure)
        severities = time_severity(saving, fast.data_parallel()), evidence.memory_severity(freed)
        if not any(severities):
            continue
        largest = max(layers, key=lambda layer: layer.frozen_bytes)
        message = (
            f"{format_size(frozen)} of weights are frozen, in {counted(len(layers), 'layer')} such as "
            f"`{largest.path}`; {format_size(usage.trainable_bytes)} are trained. In every step the frozen ones are "
            f"broadcast, get gradients of zeros on each of {usage.replicas} GPUs, and those are reduced: about "
            f"{format_seconds(speed.link(frozen))} each way over {speed.costs.link.name}. As buffers they are only "
            "broadcast; DDP does neither."
        )
        if severities[1]:
            message += f" The zeros and their sum also add {format_size(freed)} to the highest peak."
        if fast.doing(cured).gain() < 1:
            message += " Even with buffers, one GPU may be as fast."
        fix = buffers_code(evidence.run, usage)
        severity: Severity = "warning" if "warning" in severities else "note"
        yield Diagnosis(severity, usage.wrapper.site, message, fix, cure, saving, "estimated")


def _as_buffers(one: Pass) -> Pass:
    def converted(layer: Layer) -> Layer:
        size = layer.frozen_bytes
        return replace(
            layer, parameter_bytes=layer.parameter_bytes - size, frozen_bytes=0, buffer_bytes=layer.buffer_bytes + size
        )

    return replace(one, layers=list(map(converted, one.layers)))


def _without_zeros(usage: Usage, frozen: int) -> Change:
    kept = usage.trainable_bytes / (usage.trainable_bytes + frozen)
    steps = [call.step for call in usage.calls]

    def change(blocks: Blocks) -> Blocks:
        reduced = (blocks["category"] == "replica-gradient") | (blocks["phase"] == "reduce")
        return scaled(blocks, usage.rows(blocks) & reduced & blocks["step"].isin(steps), kept)

    return change


RULE = Rule("frozen-weights-replicated", "speed", check)
