"""What each GPU holds at its peak: the bars, and the table of tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from dpdoctor.analysis.devices import highest
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Device, Holding, Run
from dpdoctor.reports import wording
from dpdoctor.reports.groups import GROUPS, by_group, group_place
from dpdoctor.reports.html.markup import Markup, joined, percent, scrolling, tag
from dpdoctor.units import format_shape, format_size

# A table with more rows than this scrolls in a box of its own.
_MOST_ROWS_IN_FULL = 12


def legend(places: Iterable[int]) -> Markup:
    keys = (
        tag("button", _swatch(place), GROUPS[place].name, type="button", data_group=place, aria_pressed="false")
        for place in sorted(set(places))
    )
    return tag("div.legend", keys, role="group", aria_label="Show one category")


def groups_at_peak(run: Run) -> set[int]:
    return {group_place(row.category) for device in run.devices for row in device.at_peak}


def _swatch(place: int) -> Markup:
    return tag(f"i.swatch.fill.g{place}")


def bars(run: Run, scale: int) -> Markup:
    return tag("div.bars", (_bar(run, device, scale) for device in run.devices))


def _bar(run: Run, device: Device, scale: int) -> Markup:
    sizes = by_group(device)
    said = {place: f"{GROUPS[place].name}: {format_size(sizes[place])}" for place in sorted(sizes)}
    parts = (
        tag(
            f"div.part.fill.g{place}",
            tag("span", GROUPS[place].name),
            style=f"width:{percent(sizes[place] / max(scale, 1))}",
            title=text,
            data_group=place,
        )
        for place, text in said.items()
    )
    return tag(
        "div.row",
        tag("b", wording.gpu_label(run, device)),
        tag("div.bar", parts, role="img", aria_label="; ".join(said.values()) or "nothing"),
        tag("span.number", format_size(device.peak_allocated_bytes)),
    )


def holdings(run: Run) -> Markup:
    """A row for each category and line, and a column for each GPU."""
    devices = [device for device in run.devices if device.peak_allocated_bytes]
    top = devices.index(highest(run))
    rows: dict[tuple[str, str | None, int | None], dict[int, Holding]] = defaultdict(dict)
    for column, device in enumerate(devices):
        for row in device.at_peak:
            rows[row.category, row.file, row.line][column] = row
    ordered = sorted(rows.values(), key=lambda held: -held[top].bytes if top in held else 0)

    with_shapes = any(row.shape for device in devices for row in device.at_peak)
    long = len(rows) > _MOST_ROWS_IN_FULL

    def header(name: str, numeric: bool = False, sort: str | None = None) -> Markup:
        return tag("th" + ".number" * numeric, tag("button", name, type="button"), scope="col", aria_sort=sort)

    headers = [
        header("category"),
        *(header(wording.gpu_label(run, d), True, "descending" if d is devices[top] else None) for d in devices),
        header("tensors", numeric=True),
        header("largest") if with_shapes else None,
        header("line"),
    ]
    body = tag("tbody", (_holding(run, held, len(devices), with_shapes) for held in ordered))
    table = tag("table.holdings" + ".long" * long, tag("thead", tag("tr", headers)), body)
    hint = "Choose a category to see only its tensors."
    if long:
        hint = f"The table scrolls: it has {len(rows)} rows. {hint}"
    return joined(scrolling("What is alive at each GPU's peak", table), tag("p.aside", hint))


def _holding(run: Run, held: dict[int, Holding], columns: int, with_shapes: bool) -> Markup:
    row = max(held.values(), key=lambda found: found.bytes)
    sizes = [held[column].bytes if column in held else 0 for column in range(columns)]
    excerpt = run.excerpt(Site(row.file, row.line)) if row.file and row.line else None
    place = wording.place(row.file, row.line)
    shape = row.shape and f"{format_shape(row.shape.sizes)} {row.shape.dtype}"
    statement = " ".join(excerpt.text.split()) if excerpt else None
    return tag(
        "tr",
        tag("th", _swatch(group_place(row.category)), row.category, tag("small", place), scope="row"),
        (tag("td.number", format_size(size) if size else "–", data_value=size) for size in sizes),
        tag("td.number", f"{row.blocks:,}" if row.blocks else "", data_value=row.blocks),
        tag("td.shape", shape) if with_shapes else None,
        tag("td.line", tag("code", place), statement and tag("code.statement", statement)),
        data_of_group=group_place(row.category),
    )
