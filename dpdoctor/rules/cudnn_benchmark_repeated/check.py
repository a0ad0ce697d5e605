"""`cudnn.benchmark` tunes every convolution again in every step."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.rules.base import Diagnosis, Evidence, Rule, time_severity
from dpdoctor.strategies.dp.speed.estimate import FAST_HOST
from dpdoctor.units import counted, format_seconds

_FIX = "# In place of the line that turns it on:\ntorch.backends.cudnn.benchmark = False"


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    speed = evidence.speed
    tuning = [one for one in speed.work.passes if one.tunes and one.convolutions] if speed else []
    if speed is None or not tuning:
        return
    fast = speed.under(FAST_HOST)
    severity = time_severity(fast.data_parallel() - fast.untuned().data_parallel(), fast.data_parallel())
    if severity is None:
        return
    now, cured = speed.data_parallel(), speed.untuned().data_parallel()
    worst = max(tuning, key=lambda one: one.convolutions)
    message = (
        f"cudnn.benchmark is on, and cuDNN keeps what it tuned for each thread. The wrapper starts {worst.replicas} "
        f"new threads in every forward pass, and each tunes {counted(worst.convolutions, 'shape')} of convolution "
        f"again. A step takes about {format_seconds(now)}, and {format_seconds(cured)} with it off. "
        "DDP tunes only once."
    )
    yield Diagnosis(severity, worst.usage.wrapper.site, message, _FIX, saves_seconds=now - cured, basis="estimated")


RULE = Rule("cudnn-benchmark-repeated", "speed", check)
