"""Stores a long list of dataclasses by column, which keeps a run file small."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import types
import typing
from collections.abc import Container, Iterable
from typing import Annotated, Any

from dpdoctor.record.constraints import within


def to_columns(row_type: type, rows: list[Any], plain: Container[str]) -> dict[str, Any]:
    """Return a list for each `plain` field. Any other gets its distinct `values`, and `codes` that index them."""
    columns: dict[str, Any] = {}
    for field in dataclasses.fields(row_type):
        cells = columns[field.name] = [getattr(row, field.name) for row in rows]
        if field.name not in plain:
            numbers: dict[Any, int] = {}
            codes = [numbers.setdefault(cell, len(numbers)) for cell in cells]
            columns[field.name] = {"values": list(numbers), "codes": codes}
    return columns


@functools.cache
def columns_type(row_type: type) -> type:
    """Return the dataclass that describes what `to_columns` writes. A field with a default may have no column."""
    hints: Any = typing.get_type_hints(row_type, include_extras=True)
    codes, columns = list[Annotated[int, within(ge=0)]], list[Any]()
    for field in dataclasses.fields(row_type):
        cells = types.GenericAlias(list, hints[field.name])
        coded = dataclasses.make_dataclass(f"{field.name}_column", [("values", cells), ("codes", codes)])
        is_required = field.default is dataclasses.MISSING
        columns.append((field.name, cells | coded) if is_required else (field.name, cells | coded | None, None))
    return dataclasses.make_dataclass(f"{row_type.__name__}Columns", columns)


def from_columns(row_type: type, stored: Any) -> Iterable[Any]:
    """Return the rows of an instance of `columns_type(row_type)`."""
    cells = {name: _cells(column) for name, column in vars(stored).items() if column is not None}
    if len(set(map(len, cells.values()))) > 1:
        raise ValueError("The columns differ in length")
    fields = dataclasses.fields(row_type)
    return map(row_type, *(cells.get(field.name, itertools.repeat(field.default)) for field in fields))


def _cells(column: Any) -> list[Any]:
    if isinstance(column, list):
        return column
    if max(column.codes, default=-1) >= len(column.values):
        raise ValueError("A column has a code with no value")
    return [column.values[code] for code in column.codes]
