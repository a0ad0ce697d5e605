"""Parses and formats sizes and times as people type and read them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dpdoctor.errors import BadInput

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_NUMBER = r"(?:[1-9][0-9]{0,2}(?:,[0-9]{3}){1,5}|[0-9]{1,18})(?:\.[0-9]{0,18})?|\.[0-9]{1,18}"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])i?b?|(b))")


def parse_size(text: str) -> int:
    """Read `11GiB`, `11 GB` or `11G`. All are binary, as on a GPU's box: an "11 GB" GPU has 11 GiB."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise BadInput(f"{text!r} is not a size.", "Write a number and a unit, such as 11GiB, 1.5GiB or 11000MiB.")
    number, unit = match[1], match[2] or match[3]
    if unit == "m" and re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", number):
        raise BadInput(f"The point in {text!r} could mark thousands.", "Leave it out, or give fewer decimals.")
    size = int(float(number.replace(",", "")) * KIB ** "bkmgt".index(unit))
    if size == 0:
        raise BadInput(f"The size {text!r} is zero.", "Give a size above zero, such as 11GiB.")
    return size


def split_sizes(text: str) -> list[str]:
    # A size ends in its unit, so a comma after a digit is inside one, as in 11,000MiB.
    return re.split(r"(?<![0-9]),", text)


def format_size(size: float) -> str:
    """Format a size in MiB unless it is tiny, so that figures compare at a glance and with nvidia-smi."""
    if abs(size) >= 10 * MIB or size == 0:
        return f"{size / MIB:,.0f} MiB"
    if abs(size) >= MIB / 10:
        return f"{size / MIB:.1f} MiB"
    return f"{size / KIB:.1f} KiB" if abs(size) >= KIB else f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 10:
        return f"{seconds:,.1f} s"
    milliseconds = seconds * 1000
    return f"{milliseconds:,.{0 if milliseconds >= 100 else 1 if milliseconds >= 1 else 2}f} ms"


def format_shape(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape)) or "scalar"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
