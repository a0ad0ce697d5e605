"""Frozen weights are sent to every GPU, given zero gradients and reduced, in every step."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.layers import frozen_bytes
from dpdoctor.analysis.timeline import Blocks, Change, scaled
from dpdoctor.analysis.usage import Usage, is_trained, under_trainer
from dpdoctor.record.run import Severity
from dpdoctor.rules.base import Diagnosis, Evidence, Rule, time_severity
from dpdoctor.strategies.ddp.port import port_code
from dpdoctor.strategies.dp.speed.step import FAST_HOST, Step
from dpdoctor.units import MIB, counted, format_seconds, format_size

_MIN_BYTES = 8 * MIB

FIX = """\
# This applies to weights that stay frozen for the whole run: a buffer cannot be unfrozen.
# After `model` is frozen and on its GPU, and before the optimizer is built:
for part in model.modules():
    for name, weight in list(part.named_parameters(recurse=False)):
        if not weight.requires_grad:
            delattr(part, name)
            part.register_buffer(name, weight.detach())"""


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for usage in filter(lambda usage: is_trained(usage.typical), evidence.usages):
        layers = [layer for layer in usage.wrapper.layers if layer.frozen_bytes]
        frozen = frozen_bytes(layers)
        if frozen < _MIN_BYTES:
            continue
        what_if = _without_zeros(usage, frozen)
        freed = evidence.timeline.saving(what_if)
        slows, saving, about_time = _about_time(evidence.step, usage, frozen)
        severities = slows, evidence.memory_severity(freed)
        if not any(severities):
            continue
        largest = max(layers, key=lambda layer: layer.frozen_bytes)
        message = (
            f"{format_size(frozen)} of weights are frozen, in {counted(len(layers), 'layer')} such as "
            f"`{largest.path}`; {format_size(usage.trainable_bytes)} are trained. In every step the frozen ones are "
            f"broadcast, get gradients of zeros on each of {usage.replicas} GPUs, and those are reduced. "
            f"As buffers they are only broadcast; DDP does neither.{about_time}"
        )
        if severities[1]:
            message += f" The zeros and their sum also add {format_size(freed)} to the highest peak."
        fix = port_code(evidence.run, usage) if under_trainer(usage.trace) else FIX
        severity: Severity = "warning" if "warning" in severities else "note"
        yield Diagnosis(severity, usage.wrapper.site, message, fix, what_if, saving, "estimated")


def _about_time(step: Step | None, usage: Usage, frozen: int) -> tuple[Severity | None, float | None, str]:
    """Return how much the reduction matters, what the fix saves, and sentences that say so."""
    if step is None:
        # The run ended in its first step, perhaps because the zeros filled a GPU.
        return None, None, ""
    fixed = step.moving_less("reduce", step.calls_of(usage) * frozen)
    copying = step.gpu_time_saved(fixed)
    text = f" Each way takes about {format_seconds(copying)} over {step.links.nccl_link.name}"
    text += ", partly hidden behind the host's work." if step.hides(fixed) else "."
    if fixed.untuned().under(FAST_HOST).gain() < 1:
        text += " Even with buffers, one GPU may be as fast."
    return time_severity(copying, step.untuned().under(FAST_HOST).busy_seconds), step.saving(fixed), text


def _without_zeros(usage: Usage, frozen: int) -> Change:
    kept = usage.trainable_bytes / (usage.trainable_bytes + frozen)
    steps = [call.step for call in usage.calls]

    def change(blocks: Blocks) -> Blocks:
        reduced = (blocks["category"] == "replica-gradient") | (blocks["phase"] == "reduce")
        return scaled(blocks, usage.rows(blocks) & reduced & blocks["step"].isin(steps), kept)

    return change


RULE = Rule("frozen-weights-replicated", "speed", check)
