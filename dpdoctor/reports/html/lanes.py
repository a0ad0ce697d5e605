"""A lane for each GPU, with the phases of a steady step."""

from __future__ import annotations

from collections import defaultdict

from dpdoctor.record.run import Run
from dpdoctor.reports import plain, tables, wording
from dpdoctor.reports.html.markup import Markup, grid_table, percent, section, tag
from dpdoctor.units import format_seconds


def steady_step(run: Run) -> Markup | None:
    grids = plain.grids(tables.phases(run))
    if not grids:
        return None
    lanes: dict[int, dict[str, float]] = defaultdict(dict)
    for phase in run.phases:
        for share in phase.devices:
            if share.seconds:
                lanes[share.device][phase.name] = share.seconds
    scale = max((sum(lane.values()) for lane in lanes.values()), default=0)
    rows = (_lane(run, place, lanes[place], scale) for place in sorted(lanes))
    names = [phase.name for phase in run.phases if any(phase.name in lane for lane in lanes.values())]
    return section(
        grids[0].title,
        tag("div.bars.lanes", rows),
        tag("div.key", (tag("span", tag("i.swatch", data_phase=name), name) for name in names)),
        tag("p.aside", "The mean of the steady steps, in the order of this key. A GPU's times include its waiting."),
        grid_table(grids[0]),
    )


def _lane(run: Run, place: int, seconds: dict[str, float], scale: float) -> Markup:
    about = "≈ " if run.backend == "simulated" else ""
    said = {name: f"{name}: {about}{format_seconds(time)}" for name, time in seconds.items()}
    parts = (
        tag("div.part", tag("span", name), style=f"width:{percent(time / scale)}", title=said[name], data_phase=name)
        for name, time in seconds.items()
    )
    return tag(
        "div.row",
        tag("b", wording.gpu_label(run, run.devices[place])),
        tag("div.bar", parts, role="img", aria_label="; ".join(said.values())),
        tag("span.number", about + format_seconds(sum(seconds.values()))),
    )
