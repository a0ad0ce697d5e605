"""Frozen weights are sent to every GPU, given zero gradients and reduced, in every step."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.advice.speed_code import buffers_code
from dpdoctor.analysis.layers import frozen_bytes
from dpdoctor.analysis.timeline import Blocks, Change, scaled
from dpdoctor.analysis.usage import Usage, is_trained
from dpdoctor.record.run import Severity
from dpdoctor.rules.base import Diagnosis, Evidence, Rule, time_severity
from dpdoctor.strategies.dp.speed.step import FAST_HOST
from dpdoctor.units import MIB, counted, format_seconds, format_size

_LEAST_BYTES = 8 * MIB


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    # A run that ran out of memory in its first step has none, but the zeros may be the cause.
    step = evidence.step
    for usage in filter(lambda usage: is_trained(usage.typical), evidence.usages):
        layers = [layer for layer in usage.wrapper.layers if layer.frozen_bytes]
        frozen = frozen_bytes(layers)
        if frozen < _LEAST_BYTES:
            continue
        cure = _without_zeros(usage, frozen)
        freed = evidence.timeline.saving(cure)
        slows, saving, about_time, is_futile = None, None, "", False
        if step:
            size = step.calls_of(usage) * frozen
            fixed = step.moving_less("reduce", size)
            slows = time_severity(step.gpu_time_saved(fixed), step.untuned().under(FAST_HOST).busy_seconds)
            saving, is_futile = step.saving(fixed), fixed.untuned().under(FAST_HOST).gain() < 1
            about_time = f": about {format_seconds(step.gpu_time_saved(fixed))} each way over {step.costs.link.name}"
            about_time += ", part of it hidden behind the host's work" * step.hides(fixed)
        severities = slows, evidence.memory_severity(freed)
        if not any(severities):
            continue
        largest = max(layers, key=lambda layer: layer.frozen_bytes)
        message = (
            f"{format_size(frozen)} of weights are frozen, in {counted(len(layers), 'layer')} such as "
            f"`{largest.path}`; {format_size(usage.trainable_bytes)} are trained. In every step the frozen ones are "
            f"broadcast, get gradients of zeros on each of {usage.replicas} GPUs, and those are reduced{about_time}. "
            "As buffers they are only broadcast; DDP does neither."
        )
        if severities[1]:
            message += f" The zeros and their sum also add {format_size(freed)} to the highest peak."
        if is_futile:
            message += " Even with buffers, one GPU may be as fast."
        fix = buffers_code(evidence.run, usage)
        severity: Severity = "warning" if "warning" in severities else "note"
        yield Diagnosis(severity, usage.wrapper.site, message, fix, cure, saving, "estimated")


def _without_zeros(usage: Usage, frozen: int) -> Change:
    kept = usage.trainable_bytes / (usage.trainable_bytes + frozen)
    steps = [call.step for call in usage.calls]

    def change(blocks: Blocks) -> Blocks:
        reduced = (blocks["category"] == "replica-gradient") | (blocks["phase"] == "reduce")
        return scaled(blocks, usage.rows(blocks) & reduced & blocks["step"].isin(steps), kept)

    return change


RULE = Rule("frozen-weights-replicated", "speed", check)
