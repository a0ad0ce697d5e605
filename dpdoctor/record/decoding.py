"""Turns JSON values into the record's dataclasses with msgspec, and describes them as a JSON Schema."""

from __future__ import annotations

import json
import typing
from typing import Any, TypeVar

import msgspec

from dpdoctor.record.encoding import CustomEncoded
from dpdoctor.record.results import Saved

T = TypeVar("T")


def decode(kind: type[T], data: Any) -> T:
    """Validate `data` and return it as a `kind`, or raise ValueError with the path of the key that is wrong.

    Unknown keys are ignored and missing ones take their defaults, so that the format can grow.
    """
    try:
        return msgspec.convert(data, kind, str_keys=True, dec_hook=_decode_custom)
    except msgspec.ValidationError as error:
        # An error inside a custom type has a path within that type, and then the path to it.
        problem, *paths = str(error).split(" - at `$")
        path = "".join(part.removesuffix("`") for part in reversed(paths))
        raise ValueError(f"{problem} - at `${path}`" if path else problem) from None


def _decode_custom(kind: type[CustomEncoded], data: Any) -> CustomEncoded:
    return kind.from_stored(decode(kind.stored_type(), data))


def json_schema() -> str:
    """Return the text of docs/run.schema.json."""
    results = typing.get_args(Saved)
    references, definitions = msgspec.json.schema_components(
        [*results, *(kind.stored_type() for kind in CustomEncoded.__subclasses__())],
        schema_hook=lambda kind: {"$ref": f"#/$defs/{typing.cast(CustomEncoded, kind).stored_type().__name__}"},
    )
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A dpdoctor run file",
        "anyOf": references[: len(results)],
        "$defs": dict(sorted(definitions.items())),
    }
    return json.dumps(schema, indent=2) + "\n"
