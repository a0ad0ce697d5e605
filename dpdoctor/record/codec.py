"""Turns the record's dataclasses into JSON values and back, checking every value against its type."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, Union

T = TypeVar("T")

# `Annotated[list[Row], COLUMNS]` is stored column by column, with each distinct value written once.
COLUMNS = "columns"


class Malformed(ValueError):
    """A JSON value does not have the form that its place in the record needs."""

    def __init__(self, problem: str, place: str = "") -> None:
        super().__init__(f"{place or 'the top level'} {problem}")
        self.problem, self.place = problem, place

    def inside(self, key: str) -> Malformed:
        return Malformed(self.problem, f"{key}.{self.place}" if self.place else key)


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            name: _encode_columns(getattr(value, name), _row_type(hint))
            if typing.get_origin(hint) is Annotated
            else encode(getattr(value, name))
            for name, hint in _hints(type(value)).items()  # type: ignore[arg-type]
        }
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {str(key): encode(item) for key, item in value.items()}
    return value


def _row_type(hint: Any) -> Any:
    return typing.get_args(typing.get_args(hint)[0])[0]


def _encode_columns(rows: list[Any], row_type: Any) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, hint in _hints(row_type).items():
        cells = [getattr(row, name) for row in rows]
        if hint in (int, int | None):
            columns[name] = cells
        else:
            numbers: dict[Any, int] = {}
            codes = [numbers.setdefault(cell, len(numbers)) for cell in cells]
            columns[name] = {"values": encode(list(numbers)), "codes": codes}
    return columns


def decode(kind: type[T], data: Any) -> T:
    """Unknown keys are passed over and missing ones take their defaults, so that a format can grow."""
    return typing.cast(T, _decoder(kind)(data))  # type: ignore[arg-type]


def _expect(data: Any, kind: type, described: str) -> Any:
    if type(data) is not kind:
        raise Malformed(f"should be {described}")
    return data


def _within(key: object, read: Callable[[Any], Any], data: Any) -> Any:
    try:
        return read(data)
    except Malformed as error:
        raise error.inside(str(key)) from None


def _integer(data: Any) -> int:
    if type(data) is not int or abs(data) >= 1 << 62:
        raise Malformed("should be a whole number")
    return data


def _number(data: Any) -> float:
    if type(data) is float and math.isfinite(data):
        return data
    if type(data) is not int:
        raise Malformed("should be a number")
    return float(_integer(data))


def _integer_key(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 18):
        raise Malformed("should have whole numbers as keys")
    return int(key)


@functools.cache
def _decoder(hint: Any) -> Callable[[Any], Any]:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is int:
        return _integer
    if hint is float:
        return _number
    if hint in (str, bool):
        return lambda data: _expect(data, hint, "text" if hint is str else "true or false")
    if origin is Literal:
        return functools.partial(_decode_choice, parts)
    if origin in (Union, types.UnionType):
        (present,) = (part for part in parts if part is not type(None))
        read_present = _decoder(present)
        return lambda data: None if data is None else read_present(data)
    if origin is Annotated:
        return functools.partial(_decode_columns, _row_type(hint))
    if origin in (list, tuple):
        read = _decoder(parts[0])
        return lambda data: origin(_within(i, read, x) for i, x in enumerate(_expect(data, list, "a list")))
    if origin is dict:
        read_key, read_item = _integer_key if parts[0] is int else str, _decoder(parts[1])
        return lambda data: {
            read_key(key): _within(key, read_item, item) for key, item in _expect(data, dict, "an object").items()
        }
    return functools.partial(_decode_object if dataclasses.is_dataclass(hint) else _decode_row, hint)


def _decode_choice(choices: tuple[Any, ...], data: Any) -> Any:
    if data not in choices:
        raise Malformed(f"should be one of {', '.join(map(str, choices))}")
    return data


def _decode_row(kind: Any, data: Any) -> Any:
    hints = _hints(kind)
    if len(_expect(data, list, "a list")) != len(hints):
        raise Malformed(f"should have {len(hints)} items")
    return kind(*(_decoder(hint)(item) for hint, item in zip(hints.values(), data, strict=True)))


def _present_fields(kind: Any, data: Any) -> dict[str, Any]:
    _expect(data, dict, "an object")
    for field in dataclasses.fields(kind):
        required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if required and field.name not in data:
            raise Malformed("is missing", field.name)
    return {name: hint for name, hint in _hints(kind).items() if name in data}


def _decode_object(kind: Any, data: Any) -> Any:
    fields = _present_fields(kind, data)
    return kind(**{name: _within(name, _decoder(hint), data[name]) for name, hint in fields.items()})


def _decode_column(hint: Any, data: Any) -> list[Any]:
    read = _decoder(hint)
    if type(data) is list:
        return [read(cell) for cell in data]
    column = _expect(data, dict, "a column")
    values = [read(value) for value in _expect(column.get("values"), list, "a column")]
    codes = _expect(column.get("codes"), list, "a column")
    if not all(type(code) is int and 0 <= code < len(values) for code in codes):
        raise Malformed("has a code with no value")
    return [values[code] for code in codes]


def _decode_columns(row_type: Any, data: Any) -> list[Any]:
    columns = {
        name: _within(name, functools.partial(_decode_column, hint), data[name])
        for name, hint in _present_fields(row_type, data).items()
    }
    if len({len(column) for column in columns.values()}) > 1:
        raise Malformed("has columns of different lengths")
    return [row_type(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
