"""Defines the small values that every part of the record uses."""

from typing import NamedTuple


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    dtype: str
