"""Places the speed-up's curves in the coordinates of their drawing."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from dpdoctor.record.scaling import Scaling
from dpdoctor.reports.scaling import with_range
from dpdoctor.strategies.registry import STRATEGIES
from dpdoctor.units import counted

WIDTH, HEIGHT = 560, 280
LEFT, RIGHT, TOP, BOTTOM = 40, 540, 12, 238
_MAX_GRID_LINES = 8


class Dot(NamedTuple):
    x: float
    y: float
    label: str
    is_this_run: bool


@dataclass
class Line:
    name: str
    title: str
    dots: list[Dot]
    # SVG's lists of points.
    centre: str
    band: str


@dataclass
class Plot:
    lines: list[Line]
    # Positions, by the number of GPUs and by the speed-up.
    across: dict[int, float]
    up: dict[float, float]


def plot(scaling: Scaling) -> Plot:
    counts = [point.gpus for point in next(iter(scaling.curves.values()))]
    highest = max(1.0, *(point.speed_up_range[1] for points in scaling.curves.values() for point in points))
    spacing = 2.0 ** math.ceil(math.log2(highest / _MAX_GRID_LINES)) if highest > 2 else 0.5
    marks = [spacing * place for place in range(math.ceil(highest / spacing) + 1)]
    across = {gpus: round(LEFT + (RIGHT - LEFT) * math.log(gpus) / math.log(counts[-1]), 1) for gpus in counts}

    def y(speed_up: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * speed_up / marks[-1], 1)

    lines: list[Line] = []
    for name, points in scaling.curves.items():
        title = STRATEGIES[name].title
        dots = [
            Dot(
                across[point.gpus],
                y(point.speed_up),
                f"{title} on {counted(point.gpus, 'GPU')}: {with_range(point)}",
                not lines and point.gpus == scaling.gpus,
            )
            for point in points
        ]
        low, high = ([f"{across[x.gpus]},{y(x.speed_up_range[end])}" for x in points] for end in (0, 1))
        lines.append(Line(name, title, dots, " ".join(f"{x.x},{x.y}" for x in dots), " ".join(low + high[::-1])))
    return Plot(lines, across, {mark: y(mark) for mark in sorted({*marks, 1.0} if spacing <= 2 else marks)})
