"""Keeps the user's text from acting on a terminal or a CI log, and a report legible where only ASCII is printed."""

from __future__ import annotations

import re

_CONTROLS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ASCII = str.maketrans(
    {"×": "x", "·": ".", "│": "|", "…": "~", "█": "#", "▓": "%", "▒": "=", "░": "-", "▚": "o", "▞": "i"}
)


def visible(text: str) -> str:
    """Return one line, in which control characters and lone surrogates are spelled out."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def as_encodable(text: str, encoding: str) -> str:
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_ASCII).encode(encoding, "replace").decode(encoding)
    return text


def escape_ci_commands(line: str) -> str:
    """Break up a CI runner's log commands. Wrapping can bring the user's text to the start of a line."""
    return re.sub(r"^((?:\s|\x1b\[[\d;]*m)*)::", r"\1\\::", line).replace("##[", "##\\[").replace("##vso[", "##vso\\[")
