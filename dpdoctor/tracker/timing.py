"""Turns the clock readings at phase boundaries into each span's times."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from dpdoctor.backends.base import Reading
from dpdoctor.record.trace import Span


def time_spans(spans: Sequence[Span], readings: Sequence[Reading]) -> None:
    """Set each span's times. A phase ends when the host and every GPU are past it, so phases add up to the step."""
    for span, (before, after) in zip(spans, itertools.pairwise(readings), strict=True):
        span.seconds = seconds_between(before, after)
        span.work = after.work
        span.device_seconds = {
            device: max(0.0, reached - before.devices[device])
            for device, reached in after.devices.items()
            if device in before.devices
        }


def seconds_between(before: Reading, after: Reading) -> float:
    return max(0.0, _latest(after) - _latest(before))


def _latest(reading: Reading) -> float:
    return max([reading.host, *reading.devices.values()])
