"""Finds the JSON in a run file, however people saved it: gzipped, as UTF-16, or among the lines of a log."""

from __future__ import annotations

import functools
import gzip
import io
import json
import math
import os
import re
import zlib
from typing import Any

from dpdoctor.errors import BadInput
from dpdoctor.record.limits import MAX_RUN_FILE_BYTES
from dpdoctor.units import MIB, format_size

MAKE_ONE = "Make one with `dpdoctor profile --json FILE`."

_GZIP = b"\x1f\x8b"
# How every result begins. After a key, it is a run inside another result.
_START = re.compile(r'\{(?<!":\{)(?<!": \{)\s*"format"\s*:\s*\d')


def read_json(path: str) -> Any:
    text = _read_text(path)
    if not text or text.isspace():
        raise BadInput(f"{path} is empty.", MAKE_ONE)
    try:
        return _parse(text, path)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise BadInput(f"{path} is not JSON, or it was cut short: see {where}.", MAKE_ONE) from None
    except (ValueError, RecursionError):
        raise _not_json(path) from None


class NumberOutOfRange:
    """Takes the place of a number that no report could compute with, so that validation names its key."""


def _integer(text: str) -> object:
    return number if abs(number := int(text)) < 2**62 else NumberOutOfRange()


def _float(text: str) -> object:
    return number if math.isfinite(number := float(text)) else NumberOutOfRange()


def _parse(text: str, path: str) -> Any:
    # Not msgspec's parser, which refuses the lone surrogates that stand for undecodable bytes in file names.
    parser = json.JSONDecoder(parse_int=functools.lru_cache(2**16)(_integer), parse_float=_float, parse_constant=_float)
    try:
        return parser.decode(text)
    except json.JSONDecodeError:
        start = _START.search(text)
        if start is None:
            raise
    data, end = parser.raw_decode(text, start.start())
    if _START.search(text, end):
        raise BadInput(f"{path} holds more than one result.", "Save each in a file of its own: write >, not >>.")
    return data


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_RUN_FILE_BYTES:
                raise _too_large(path)
            content = _read_bounded(gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP) else file, path)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise BadInput(f"{path} is a gzip file that is damaged or was cut short.", "Copy it again.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    return _decoded(content)


def _read_bounded(file: io.BufferedIOBase, path: str) -> bytearray:
    """Read up to the size limit. A pipe, a device or a gzip file does not tell its length beforehand."""
    content = bytearray(file.read(MIB))
    if "\0" in _decoded(content):
        raise _not_json(path)
    while chunk := file.read(MIB):
        content += chunk
        if len(content) > MAX_RUN_FILE_BYTES:
            raise _too_large(path)
    return content


def _decoded(content: bytearray) -> str:
    # dpdoctor writes ASCII, but the lines of a log may be in any encoding.
    return content.decode(json.detect_encoding(content), "replace")


def _not_json(path: str) -> BadInput:
    return BadInput(f"{path} is not a run file: it is not JSON.", MAKE_ONE)


def _too_large(path: str) -> BadInput:
    return BadInput(f"{path} is larger than {format_size(MAX_RUN_FILE_BYTES)}, the limit for a run file.")
