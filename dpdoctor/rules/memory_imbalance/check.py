"""One GPU holds more than the others, and no other finding says why."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.devices import highest
from dpdoctor.analysis.imbalance import BALANCED
from dpdoctor.record.run import Device
from dpdoctor.rules.base import Diagnosis, Evidence, Rule

# These findings name a category as the cause, whatever their fix frees.
_NAMED_BY = {
    "optimizer-state-on-gpu0": ("optimizer-state", "optimizer-temporary", "gradient", "reduce-temporary"),
    "gradients-reduced-on-gpu0": ("gradient", "replica-gradient", "reduce-temporary"),
    "uneven-split": ("activation", "backward-temporary"),
    "unequal-gpus": ("activation", "backward-temporary"),
}
_SCRIPTS_OWN = ("parameter", "buffer", "checkpoint", "other")


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    run, imbalance = evidence.run, evidence.imbalance
    if imbalance is None:
        return
    findings, leading = [*run.findings, *run.silenced], imbalance.leading
    saved = sum(finding.saves_bytes or 0 for finding in findings)
    if saved >= imbalance.gap / 2 or any(leading.category in _NAMED_BY.get(finding.rule, ()) for finding in findings):
        return
    message = f"{imbalance.sentence} dpdoctor knows no fix that saves much of that."
    if _room(highest(run)) > BALANCED * min(map(_room, run.devices)):
        message += " That GPU has more memory than another, so this may be intended."
    elif leading.category in _SCRIPTS_OWN:
        message += " If it need not be on that GPU, keep it on the host or on another."
    yield Diagnosis("note", leading.site, message, "")


def _room(device: Device) -> int:
    return device.limit_bytes or device.total_bytes


RULE = Rule("memory-imbalance", "memory", check, runs_last=True)
