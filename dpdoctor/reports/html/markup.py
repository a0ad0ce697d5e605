"""Builds HTML in which text is escaped unless it is markup already."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import Union

from dpdoctor.reports import plain
from dpdoctor.reports.text import visible


class Markup(str):
    """Finished HTML."""


Content = Union[str, None, Iterable["Content"]]  # noqa: UP007


def joined(*content: Content) -> Markup:
    parts: list[str] = []
    for part in content:
        if isinstance(part, Markup):
            parts.append(part)
        elif isinstance(part, str):
            parts.append(html.escape(visible(part)))
        elif part is not None:
            parts.append(joined(*part))
    return Markup("".join(parts))


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """`name` may carry classes, as in `p.verdict`. In an attribute's name, `_` stands for `-`."""
    element, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{joined(str(value))}"' for key, value in attributes.items() if value is not None
    )
    return Markup(f"<{element}{written}>{joined(*content)}</{element}>")


def percent(fraction: float, digits: int = 3) -> str:
    return f"{round(fraction * 100, digits):g}%"


def code(lines: Sequence[str], kind: str = "source") -> Markup | None:
    return tag(f"pre.{kind}", Markup("\n".join(map(joined, lines)))) if lines else None


def section(title: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), *content)


def scrolling(label: str, table: Markup) -> Markup:
    return tag("div.scrolls", table, tabindex=0, role="group", aria_label=label)


def grid_table(grid: plain.Grid) -> Markup:
    def row(element: str, cells: Sequence[str]) -> Markup:
        aligned = zip(cells, grid.numeric, strict=True)
        return tag("tr", (tag(element + ".number" * numeric, cell) for cell, numeric in aligned))

    head = tag("thead", row("th", grid.headers)) if any(grid.headers) else None
    table = tag("table.compact", head, tag("tbody", (row("td", cells) for cells in grid.rows)))
    return joined(scrolling(grid.title, table), (tag("p.aside", note) for note in grid.notes))


def grid_sections(grids: Iterable[plain.Grid]) -> Markup:
    return tag("div.beside", (section(grid.title, grid_table(grid)) for grid in grids))
