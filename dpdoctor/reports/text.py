"""Keeps the user's text inert on a terminal, and the report legible where only ASCII can be printed."""

from __future__ import annotations

import re

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

_CONTROLS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ASCII = str.maketrans(
    {"×": "x", "·": ".", "│": "|", "…": "~", "█": "#", "▓": "%", "▒": "=", "░": "-", "▚": "o", "▞": "i"}
)


def visible(text: str) -> str:
    """One line, in which control characters and lone surrogates are spelled out."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def inert(text: str, style: str = "") -> Text:
    """No markup is read in it, and no control character is left."""
    return Text(visible(text), style)


def as_encodable(text: str, encoding: str) -> str:
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_ASCII).encode(encoding, "replace").decode(encoding)
    return text


def defused(line: str) -> str:
    """CI runners obey such lines in a log, and wrapping can bring the user's text to the start of one."""
    return re.sub(r"^((?:\s|\x1b\[[\d;]*m)*)::", r"\1\\::", line).replace("##[", "##\\[").replace("##vso[", "##vso\\[")


def indented(text: RenderableType) -> RenderableType:
    return Padding(text, (0, 0, 0, 2), expand=False)
