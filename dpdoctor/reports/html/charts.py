"""The figures behind the page's table of tensors and its lanes of phases."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from dpdoctor.analysis.devices import highest
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Device, Holding, Run
from dpdoctor.reports.groups import group_place


@dataclass
class HoldingRow:
    """One category and line, on all GPUs."""

    # On the GPU that holds the most of it.
    largest: Holding
    group: int
    # One for each GPU.
    sizes: list[int]
    statement: str


@dataclass
class Holdings:
    devices: list[Device]
    # The place of the fullest GPU, by which the rows are sorted.
    sorted_by: int
    rows: list[HoldingRow]
    has_shapes: bool


def percent(fraction: float, digits: int = 3) -> str:
    return f"{round(fraction * 100, digits):g}%"


def groups_at_peak(runs: Iterable[Run]) -> list[int]:
    return sorted({group_place(row.category) for run in runs for device in run.devices for row in device.at_peak})


def holdings(run: Run) -> Holdings:
    """Return what is alive at each GPU's peak."""
    devices = [device for device in run.devices if device.peak_allocated_bytes]
    top = devices.index(highest(run))
    by_origin: dict[tuple[str, str | None, int | None], dict[int, Holding]] = defaultdict(dict)
    for column, device in enumerate(devices):
        for row in device.at_peak:
            by_origin[row.category, row.file, row.line][column] = row
    rows = []
    for (category, file, line), held in by_origin.items():
        excerpt = run.excerpt(Site(file, line)) if file and line else None
        sizes = [held[column].bytes if column in held else 0 for column in range(len(devices))]
        largest = max(held.values(), key=lambda found: found.bytes)
        rows.append(
            HoldingRow(largest, group_place(category), sizes, " ".join(excerpt.text.split()) if excerpt else "")
        )
    has_shapes = any(row.shape for device in devices for row in device.at_peak)
    return Holdings(devices, top, sorted(rows, key=lambda row: -row.sizes[top]), has_shapes)


@dataclass
class Lanes:
    # For each GPU, by its place in `Run.devices`: the seconds that it spends in each phase.
    seconds: dict[int, dict[str, float]]
    phases: list[str]
    longest: float


def lanes(run: Run) -> Lanes:
    """Return each GPU's part in a steady step."""
    seconds: dict[int, dict[str, float]] = defaultdict(dict)
    for phase in run.phases:
        for share in phase.devices:
            if share.seconds:
                seconds[share.device][phase.name] = share.seconds
    phases = [phase.name for phase in run.phases if any(phase.name in lane for lane in seconds.values())]
    return Lanes(seconds, phases, max((sum(lane.values()) for lane in seconds.values()), default=0))
