"""Breaks a long line of Python so that it still runs when it is pasted."""

from __future__ import annotations

import re
import textwrap

_STRING = re.compile("|".join(rf"{quote}(?:\\.|[^{quote}\\])*{quote}" for quote in "\"'"))
# A comment, or a run of strings and other characters with no space between them.
_PIECE = re.compile(rf"#.*|(?:{_STRING.pattern}|[^\s#])+")


def folded(line: str, width: int) -> list[str]:
    if len(line) <= width:
        return [line]
    indent = line[: len(line) - len(line.lstrip())]
    pieces = _PIECE.findall(line)
    comment = pieces.pop()[1:].strip() if pieces and pieces[-1].startswith("#") else ""
    lines = textwrap.wrap(
        comment, max(width, 40), initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ", break_on_hyphens=False
    )
    current, depth = indent, 0
    for piece in pieces:
        if current.strip() and len(current) + len(piece) + len("  \\") > width:
            lines.append(current if depth else f"{current} \\")
            current = f"{indent}    "
        current += f" {piece}" if current.strip() else piece
        code = _STRING.sub("", piece)
        depth += sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))
    return [*lines, current] if pieces else lines
