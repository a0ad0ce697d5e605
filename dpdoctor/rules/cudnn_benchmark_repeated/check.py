"""`cudnn.benchmark` tunes every convolution again in every step."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.rules.base import Diagnosis, Evidence, Rule, time_severity
from dpdoctor.strategies.dp.speed.step import FAST_HOST
from dpdoctor.units import counted, format_seconds

FIX = "# In place of the line that turns it on:\ntorch.backends.cudnn.benchmark = False"


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    step = evidence.step
    shapes = max((stage.work.plans for stage in step.stages if stage.tunes), default=0) if step else 0
    if step is None or not shapes:
        return
    fast = step.under(FAST_HOST)
    severity = time_severity(fast.saving(step.untuned().under(FAST_HOST)), fast.busy_seconds)
    if severity is None:
        return
    usage, call = max(step.calls, key=lambda pair: sum(len(layer.convolutions) for layer in pair[0].wrapper.layers))
    message = (
        f"cudnn.benchmark is on, and cuDNN keeps what it tuned for each thread. The wrapper starts {len(call.devices)} "
        f"new threads in every forward pass, and each tunes {counted(shapes, 'shape')} of convolution again. A step "
        f"takes {format_seconds(step.seconds)}, and would take about {format_seconds(step.untuned().seconds)} with it "
        "off. DDP tunes only once."
    )
    saving = step.saving(step.untuned())
    yield Diagnosis(severity, usage.wrapper.site, message, FIX, saves_seconds=saving, basis="estimated")


RULE = Rule("cudnn-benchmark-repeated", "speed", check)
