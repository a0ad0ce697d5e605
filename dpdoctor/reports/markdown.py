"""Draws a report as Markdown, for a pull request or a forum post."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from dpdoctor.record.results import Saved
from dpdoctor.reports import contents, terminal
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
    Scatter,
    Table,
    Verdict,
    flattened,
    present,
)

_BAR_WIDTH = 72
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=:]|(?<=^\d)[.)](?= |$)|(?<=^\d\d)[.)](?= |$)")
# GitHub finds mentions, issue numbers, links and emoji after it has read the escapes, so only a break stops them.
_LIVE = re.compile(r"@|#(?=\d)|:(?=//|[a-z][\w+-]*:)|\bwww(?=\.)|\bGH(?=-\d)|^\d{3,}(?=[.)](?: |$))", re.IGNORECASE)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def escape(text: str) -> str:
    """Return one line of the user's text, fit for a paragraph or a table cell."""
    broken = _LIVE.sub("\\g<0>\u200b", visible(text).strip())
    return _MARKUP.sub(r"\\\g<0>", broken).translate(_ENTITIES)


def markdown(result: Saved) -> str:
    parts = present(contents.heading(result), *contents.for_document(result))
    blocks = (block for part in flattened(parts) for block in _blocks(part))
    return "\n\n".join(filter(None, ["## dpdoctor report", *blocks])) + "\n"


def _blocks(part: Part) -> Iterator[str]:
    match part:
        case Heading():
            yield escape(" · ".join(part.facts))
        case Paragraph():
            yield from ("- " * bool(line.depth) + escape(f"{line.label} {line.text}") for line in part.sentences)
        case Verdict():
            yield _bold(part.text)
            yield from map(escape, part.reasons)
        case Command():
            yield from (escape(part.lead), _code([part.line], "sh"))
        case Failure():
            yield _bold(f"{part.label} {part.headline}")
            yield _code([margin + text for margin, text in part.source])
            yield from map(escape, part.details)
        case Entry():
            yield f"### {part.label}: {escape(part.rule)}"
            yield escape(" · ".join(filter(None, [part.location, part.gain, part.basis])))
            yield _code([margin + text for margin, text in part.source])
            yield from map(escape, part.sentences)
            yield from [part.code_title, _code(part.code, part.language)] if part.code else []
        case Table():
            yield f"### {escape(part.title)}"
            headers, *rows = ([*map(escape, row)] for row in (part.headers, *part.rows))
            rule = ["--:" if column in part.numeric_columns else ":--" for column in range(len(headers))]
            yield "\n".join(f"| {' | '.join(row)} |" for row in (headers, rule, *rows))
            yield from map(escape, part.notes)
        case Caveats():
            yield f"### {part.title}"
            yield "\n".join(f"- {escape(text)}" for text in part.texts)
        case Scatter():
            yield from _blocks(part.table)
        case Chart():
            if part.kind == "peaks":
                yield _code([line.plain for line in terminal.bars(part.run, _BAR_WIDTH)])
            yield from _blocks(part.table) if part.table else []


def _bold(text: str) -> str:
    return f"**{escape(text)}**"


def _code(lines: Sequence[str], language: str = "text") -> str:
    text = "\n".join(map(visible, lines))
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}" if text else ""
