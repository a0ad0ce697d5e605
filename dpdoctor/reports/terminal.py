"""Draws a report on a terminal, with Rich. Colour only repeats what the text says."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich import table as rich_table
from rich.cells import cell_len
from rich.console import RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.text import Text

from dpdoctor.record.results import Saved
from dpdoctor.record.run import Run
from dpdoctor.reports import contents, wording
from dpdoctor.reports.folding import folded
from dpdoctor.reports.groups import GROUPS, Group, by_group
from dpdoctor.reports.text import visible
from dpdoctor.reports.view import (
    Caveats,
    Chart,
    Command,
    Entry,
    Failure,
    Heading,
    Paragraph,
    Part,
    Style,
    Table,
    Verdict,
    flattened,
)
from dpdoctor.units import format_size

_STYLES: dict[Style, str] = {
    "plain": "",
    "strong": "bold",
    "aside": "dim",
    "good": "bold green",
    "note": "bold cyan",
    "warning": "bold yellow",
    "error": "bold red",
}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_MIN_CODE_WIDTH = 20
_MAX_SOURCE_LINES = 6


def render(result: Saved, width: int, with_traceback: bool = True) -> Iterator[RenderableType]:
    return draw(contents.for_terminal(result, with_traceback), width)


def draw(parts: Sequence[Part], width: int) -> Iterator[RenderableType]:
    """Yield what to print. Print it with `crop=False`, since a source location may be wider than the terminal."""
    for part in flattened(parts):
        yield Text()
        yield from _draw_part(part, width)


def plain_text(text: str, style: str = "") -> Text:
    """Return one line in which Rich reads no markup, and no control character is left."""
    return Text(visible(text), style)


def diff_lines(patch: str) -> list[RenderableType]:
    """Return a patch in colour. Control characters are spelled out, so this is not for `git apply`."""
    lines = (line.removesuffix("\r").expandtabs(4) for line in patch.removesuffix("\n").split("\n") if patch)
    return [plain_text(line, _DIFF_STYLES.get(line[:1], "")) for line in lines]


def _draw_part(part: Part, width: int) -> Iterator[RenderableType]:
    match part:
        case Heading():
            yield from _heading(part, width)
        case Paragraph():
            for sentence in part.sentences:
                label = plain_text(sentence.label and f"{sentence.label} ", _STYLES[sentence.label_style])
                text = plain_text(sentence.text, _STYLES[sentence.style])
                yield _indented(Text.assemble(label, text), 2 * sentence.depth)
        case Verdict():
            yield plain_text(part.text, "bold")
            yield from map(plain_text, part.reasons)
        case Command():
            yield plain_text(part.lead)
            yield Segments([Segment(f"  {visible(part.line)}"), Segment.line()])
        case Failure():
            yield from [plain_text(part.label, "bold")] if part.label else []
            yield plain_text(part.headline, "bold red")
            yield from _source(part.source, width)
            yield from (_indented(plain_text(text)) for text in part.details)
            yield from (plain_text(line, "dim") for line in (["", *part.traceback] if part.traceback else []))
        case Entry():
            yield from _entry(part, width)
        case Table():
            yield from _table(part, width)
        case Caveats():
            yield from (plain_text(text, "dim") for text in part.texts)
        case Chart():
            if part.kind == "peaks":
                *lines, legend = bars(part.run, width)
                yield from (*lines, _indented(legend, _label_width(part.run) + 2), Text())
            yield from _table(part.table, width) if part.table else []


def _indented(text: RenderableType, cells: int = 2) -> RenderableType:
    return Padding(text, (0, 0, 0, cells), expand=False) if cells else text


def _heading(heading: Heading, width: int) -> list[Text]:
    lines = [Text()]
    for fact in map(plain_text, heading.facts):
        if len(lines[-1]) and len(lines[-1]) + len(fact) + 3 > width:
            lines.append(Text())
        lines[-1].append(" · " if len(lines[-1]) else "").append(fact)
    lines[0].stylize("bold reverse", 0, len(lines[0].plain.partition(" ")[0]))
    return lines


def _source(lines: list[tuple[str, str]], width: int) -> list[RenderableType]:
    return [_code_line(f"  {margin}", text, "", width) for margin, text in lines[:_MAX_SOURCE_LINES]]


def _code_line(margin: str, line: str, style: str, width: int) -> RenderableType:
    """Return a line of code with its whole indent. It wraps under its own first word, if that leaves it room."""
    line = line.expandtabs(4)
    words = line.lstrip(" ")
    indent = "\xa0" * (len(line) - len(words))
    if width - len(margin + indent) < _MIN_CODE_WIDTH:
        indent, words = "", indent + words
    grid = rich_table.Table.grid()
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(Text(margin + indent, "dim"), plain_text(words, style))
    return grid


def _entry(entry: Entry, width: int) -> Iterator[RenderableType]:
    title = plain_text(f"{entry.label}[{entry.rule}]", _STYLES[entry.style]) + plain_text(f"  {entry.location}")
    if gain := entry.gain:
        # It stands at the right, on a line of its own if need be.
        room = width - title.cell_len
        title.append(gain.rjust(room) if room >= len(gain) + 2 else f"\n{gain.rjust(width)}", "bold")
    yield title
    yield from _source(entry.source, width)
    yield from (_indented(plain_text(text)) for text in entry.sentences)
    if entry.code:
        yield _indented(Text(entry.code_title, "bold"))
    if entry.language == "diff":
        for line in entry.code:
            yield _code_line(f"    {line[:1]}", line[1:], _DIFF_STYLES.get(line[:1], ""), width)
    else:
        for line in (line for whole in entry.code for line in folded(whole, width - 4)):
            yield _code_line("    ", line, "dim" if line.lstrip().startswith("#") else "green", width)


def _table(table: Table, width: int) -> Iterator[RenderableType]:
    """Where the columns do not fit, each source location gets a line of its own below its row."""
    yield plain_text(table.title, "bold")
    header = [[plain_text(text, "dim") for text in table.headers]] if any(table.headers) else []
    rows = header + [[*map(plain_text, row)] for row in table.rows]
    widths = [max((row[column].cell_len for row in rows), default=0) for column in range(len(table.headers))]
    if table.location_column is None or sum(widths) + 2 * len(widths) <= width:
        yield _grid(rows, table.numeric_columns)
    else:
        for number, row in enumerate(rows):
            for column, cell in enumerate(row):
                cell.align("right" if column in table.numeric_columns else "left", widths[column])
            location = row.pop(table.location_column).plain.rstrip()
            yield _grid([row], range(0))
            if location and number >= len(header):
                yield Segments([Segment(f"    at {location}"), Segment.line()])
    yield from (_indented(plain_text(note)) for note in table.notes)


def _grid(rows: list[list[Text]], numeric: range) -> RenderableType:
    grid = rich_table.Table(box=None, pad_edge=False, show_header=False)
    for column in range(max(map(len, rows), default=0)):
        grid.add_column(justify="right" if column in numeric else "left", overflow="fold", no_wrap=column in numeric)
    for row in rows:
        grid.add_row(*row)
    return _indented(grid)


def _label_width(run: Run) -> int:
    return max(cell_len(visible(wording.gpu_label(run, device))) for device in run.devices)


def bars(run: Run, width: int) -> list[Text]:
    """Return a bar of block characters for each GPU's peak, and then the legend."""
    label_width, figure_width = _label_width(run), len(format_size(run.highest_peak))
    cells = max(10, width - label_width - figure_width - 4)
    lines, shown = [], set[Group]()
    for device in run.devices:
        label, sizes, bar, total = plain_text(wording.gpu_label(run, device)), by_group(device), Text(), 0
        for place, group in enumerate(GROUPS):
            total += sizes[place]
            # Rounding the running total keeps the whole bar's length right.
            if (length := round(total / run.highest_peak * cells) - len(bar)) > 0:
                bar.append(group.glyph * length, group.colour)
                shown.add(group)
        label.align("left", label_width)
        bar.align("left", cells)
        lines.append(Text("  ").join([label, bar, Text(format_size(device.peak_allocated_bytes).rjust(figure_width))]))
    keys = [Text(group.glyph, group.colour) + Text(f"\xa0{group.name}", "dim") for group in GROUPS if group in shown]
    return [*lines, Text("  ").join(keys)]
