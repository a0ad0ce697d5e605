"""The first GPU holds the summed gradients beside its replica's own."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import comment
from dpdoctor.analysis.layers import frozen_bytes
from dpdoctor.analysis.usage import under_trainer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.ddp.memory import port_of
from dpdoctor.strategies.ddp.port import launch_comment, port_code
from dpdoctor.units import format_size

_FOR_TRAINER = comment(
    "Trainer's DDP keeps two copies as well. To shard them, set fsdp=True in TrainingArguments, and launch with:"
)


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    port, timeline = port_of(evidence.usages), evidence.timeline
    if port is None:
        return
    usage = port.usage
    # The gradients of frozen weights need no move to DDP, and have a rule of their own.
    if frozen_bytes(usage.wrapper.layers) > usage.trainable_bytes:
        return
    if evidence.memory_severity(port.gain_of_buckets(timeline, settled=True)) != "warning":
        return
    severity = evidence.memory_severity(port.gain_of_buckets(timeline)) or "note"
    # Where the optimizer's state is worth the move to DDP, that finding covers the gradients too.
    if evidence.memory_severity(port.gain_of_sharding(timeline)) in ("warning", severity):
        return
    floor = evidence.imbalance_of([device.peak_allocated_bytes for device in evidence.run.devices])
    settled, peak = (format_size(max(timeline.peaks(change))) for change in (port.settled, port.plain))
    message = (
        f"{evidence.gpu(usage, usage.source_device)} receives the sum of all gradients "
        f"({format_size(sum(found.trainable_bytes for found in port.usages))}) while it still holds its replica's own. "
        f"Under DataParallel that is the floor: an imbalance of about {floor or 1:.1f} will remain. DDP with "
        f"gradient_as_bucket_view keeps one copy, and each GPU peaks at {settled}"
    )
    if peak != settled:
        message += f", but at {peak} in step 2, when DDP builds its buckets again (find_unused_parameters stops that)"
    message += "."
    if under_trainer(usage.trace):
        fix = f"{_FOR_TRAINER}\n{launch_comment(evidence.run, usage.replicas)}"
        yield Diagnosis("note", usage.wrapper.site, message, fix)
    else:
        fix = port_code(evidence.run, usage, bucket_view=True)
        yield Diagnosis(severity, usage.wrapper.site, message, fix, port.plain)


RULE = Rule("gradients-reduced-on-gpu0", "memory", check, ports_to="DDP")
