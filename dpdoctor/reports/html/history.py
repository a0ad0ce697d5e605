"""Memory over time: a chart for each GPU, all on one scale.

Each layer is a box clipped to its curve, so that its pattern is that of the bars and keeps its size under zoom.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dpdoctor.record.run import Device, Run
from dpdoctor.record.trace import Trace
from dpdoctor.reports import curves, wording
from dpdoctor.reports.curves import Level, Stretch
from dpdoctor.reports.groups import GROUPS
from dpdoctor.reports.html import peak
from dpdoctor.reports.html.markup import Markup, percent, section, tag
from dpdoctor.units import format_size

# For a whole page. This bounds its size, however many blocks and GPUs there are.
BUCKETS = 5000
_MOST_BUCKETS_A_GPU = 1400
_NARROW_SLOT = 0.35
_GAP_WEIGHT = 8.0
_THINNEST_BAND = 0.0003
_GAP = "not kept"


class _Slot(NamedTuple):
    """A step's share of the axis. No step means steps that the record left out."""

    step: int | None
    label: str
    start: float
    width: float


@dataclass
class _Band:
    name: str
    start: float
    end: float


@dataclass
class _Curve:
    points: list[tuple[float, Level]] = field(default_factory=list)
    bands: list[_Band] = field(default_factory=list)

    def shade(self, name: str, start: float, end: float) -> None:
        if self.bands and self.bands[-1].name == name:
            self.bands[-1].end = end
        else:
            self.bands.append(_Band(name, start, end))


def memory_over_time(run: Run, buckets: int) -> Markup | None:
    views = [(device, found) for device in run.devices if (found := curves.users(run, device))]
    if not views:
        return None
    slots = _slots({span.step for _, found in views for trace, _ in found for span in trace.spans})
    each = min(_MOST_BUCKETS_A_GPU, buckets // sum(len(found) for _, found in views))
    drawn = [(device, [_curve(trace, index, slots, each) for trace, index in found]) for device, found in views]
    points = [level for _, of_device in drawn for curve in of_device for _, level in curve.points]
    scale = max(run.highest_peak, *map(sum, points))
    zooms = [_Slot(0, "whole run", 0, 1), *(slot for slot in slots if slot.step is not None)]
    buttons = (
        tag("button", s.label, type="button", data_start=s.start, data_width=s.width, aria_pressed=str(not n).lower())
        for n, s in enumerate(zooms)
    )
    axis = (tag("div.step", tag("span", s.label), style=_extent(s.start, s.start + s.width)) for s in slots)
    return section(
        f"Memory over time ({run.memory_basis})",
        tag("div.zoom", buttons, role="group", aria_label="Zoom"),
        (_chart(run, device, of_device, scale) for device, of_device in drawn),
        tag("div.axis", tag("div.track", axis)),
        peak.legend(place for place, sizes in enumerate(zip(*points, strict=True)) if any(sizes)),
        tag(
            "p.aside",
            f"Every chart runs from 0 to {format_size(scale)}. Across, allocations are in their true order, but not on "
            "a clock: steps are equally wide, and short phases are widened. Choose a step to read its phases.",
        ),
    )


def _slots(steps: set[int]) -> list[_Slot]:
    parts: list[tuple[int | None, str, float]] = []
    previous = None
    for step in sorted(steps):
        if previous is not None and step > previous + 1:
            parts.append((None, f"{previous + 1}–{step - 1}" if step > previous + 2 else str(step - 1), _NARROW_SLOT))
        parts.append((step, f"step {step}", 1) if step else (0, "set-up", _NARROW_SLOT))
        previous = step
    *starts, total = itertools.accumulate((width for _, _, width in parts), initial=0.0)
    return [
        _Slot(step, label, start / total, width / total)
        for (step, label, width), start in zip(parts, starts, strict=True)
    ]


def _curve(trace: Trace, device: int, slots: Sequence[_Slot], buckets: int) -> _Curve:
    by_step: dict[int | None, list[Stretch]] = {}
    for stretch in curves.stretches(trace, device):
        by_step.setdefault(stretch.span.step, []).append(stretch)
    curve = _Curve()
    for slot in slots:
        if slot.step not in by_step:
            curve.shade(_GAP, slot.start, slot.start + slot.width)
            continue
        pieces: list[tuple[Stretch | None, float]] = []
        for stretch in by_step[slot.step]:
            if stretch.follows_gap and (pieces or not curve.bands or curve.bands[-1].name != _GAP):
                pieces.append((None, _GAP_WEIGHT))
            pieces.append((stretch, math.sqrt(max(stretch.span.end - stretch.span.start - 1, 0)) + 0.05))
        start, total = slot.start, sum(weight for _, weight in pieces)
        for piece, weight in pieces:
            width = slot.width * weight / total
            curve.shade(piece.span.phase if piece else _GAP, start, start + width)
            if piece:
                points = curves.thinned(piece.levels, round(width * buckets))
                curve.points += [(start + along * width, level) for along, level in points]
            start += width
    if len(curve.points) > 4 * buckets:
        # Very many short spans, as in a validation loop.
        kept = curves.thinned([level for _, level in curve.points], buckets)
        curve.points = [curve.points[round(along * len(curve.points))] for along, _ in kept]
    return curve


def _extent(start: float, end: float) -> str:
    return f"left:{percent(start)};width:{percent(end - start)}"


def _outline(heights: Sequence[tuple[float, int]], scale: int) -> str:
    corners, last = ["0 100%"], "100%"
    for along, size in heights:
        height = percent(1 - size / scale, 1)
        if height != last:
            corners += [f"{percent(along, 2)} {last}", f"{percent(along, 2)} {height}"]
            last = height
    return f"clip-path:polygon({','.join(corners)},100% {last},100% 100%)"


def _layers(points: Sequence[tuple[float, Level]], scale: int) -> Iterator[Markup]:
    """The highest first: each covers the lower part of the one before."""
    for place in reversed(range(len(GROUPS))):
        if any(level[place] for _, level in points):
            heights = [(along, sum(level[: place + 1])) for along, level in points]
            yield tag(f"div.layer.fill.g{place}", style=_outline(heights, scale), title=GROUPS[place].name)


def _chart(run: Run, device: Device, of_device: Sequence[_Curve], scale: int) -> Markup:
    when = wording.peak_moment(device)
    said = f"peaks at {format_size(device.peak_allocated_bytes)}{when}"
    tops = [max(curve.points, key=lambda point: sum(point[1])) for curve in of_device]
    if len(of_device) > 1:
        said += f"; the sum of the peaks of {len(of_device)} processes, with a chart for each"
    elif (missing := device.peak_allocated_bytes - sum(tops[0][1])) > device.peak_allocated_bytes / 100:
        said += f"; {format_size(missing)} of it was not traced, and is not drawn"
    label = wording.gpu_label(run, device)
    plots = (
        tag("div.plot", _track(curve, top, scale), role="img", aria_label=f"{label} {said}")
        for curve, top in zip(of_device, tops, strict=True)
    )
    return tag("figure", tag("figcaption", tag("b", label), " ", said), plots)


def _track(curve: _Curve, top: tuple[float, Level], scale: int) -> Markup:
    phases = [band for band in curve.bands if band.name != _GAP and band.end - band.start >= _THINNEST_BAND]
    gaps = [band for band in curve.bands if band.name == _GAP]

    def shaded(kind: str, band: _Band) -> Markup:
        style = _extent(band.start, band.end)
        return tag(f"div.{kind}", tag("span", band.name), style=style, title=band.name, data_phase=band.name)

    along, level = top
    mark = tag("div.peak", style=f"left:{percent(along)};bottom:{percent(sum(level) / scale)}", data_bytes=sum(level))
    return tag(
        "div.track",
        (shaded("band", band) for band in phases),
        tag("div.layers", _layers(curve.points, scale), mark),
        (shaded("gap", band) for band in gaps),
    )
