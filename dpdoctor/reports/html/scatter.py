"""Lays out the plot of peak memory against step time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dpdoctor.reports.view import Scatter
from dpdoctor.units import GIB, MIB

_MAX_TICKS = 6
_MARGIN = 1.08


@dataclass
class Axis:
    """A scale from zero to `end`."""

    end: float
    ticks: list[tuple[float, str]]


def time_axis(plot: Scatter) -> Axis:
    longest = max(point.seconds for point in plot.points)
    return _axis(longest, 1, "s") if longest >= 2 else _axis(longest, 1e-3, "ms")


def memory_axis(plot: Scatter) -> Axis:
    most = max(plot.limit_bytes, *(point.bytes for point in plot.points), 1)
    return _axis(most, GIB, "GiB") if most >= 2 * GIB else _axis(most, MIB, "MiB")


def _axis(most: float, unit: float, name: str) -> Axis:
    end = _MARGIN * most / unit
    power = 10.0 ** math.floor(math.log10(end / _MAX_TICKS))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if end / (factor * power) <= _MAX_TICKS)
    values = (number * step for number in range(int(end / step) + 1))
    return Axis(end * unit, [(value / end, f"{value:,g} {name}" if value else "0") for value in values])
