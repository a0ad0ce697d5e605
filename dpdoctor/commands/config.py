"""Reads `[tool.dpdoctor]` from pyproject.toml. A setting there is written as its option is."""

from __future__ import annotations

import difflib
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dpdoctor.errors import BadInput
from dpdoctor.record.assumptions import parse_assumption
from dpdoctor.record.limits import MAX_COUNT, MAX_SIZE, MAX_SOURCE_FILE_BYTES
from dpdoctor.units import GIB, format_size, parse_size, split_sizes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def _number(text: object, least: float, example: str) -> float:
    try:
        number = float(str(text))
    except ValueError:
        number = math.nan
    if not least <= number < math.inf:
        raise BadInput(f"{text!r} is not a number of {least:g} or more.", f"Write it like {example}.")
    return number


def _percentage(text: object) -> float:
    if not str(text).strip().endswith("%"):
        raise BadInput(f"{text!r} is not a percentage.", "Write it like 5%.")
    return _number(str(text).strip()[:-1], 0, "5%") / 100


def _count(value: object, way_out: str = "Give 1 or more.") -> int:
    if not re.fullmatch("[0-9]{1,18}", str(value)) or not 1 <= int(str(value)) <= MAX_COUNT:
        raise BadInput(f"{value!r} is not a whole number from 1 to {MAX_COUNT:,}.", way_out)
    return int(str(value))


def _size(value: object) -> int:
    size = parse_size(str(value))
    if size > MAX_SIZE:
        raise BadInput(f"{value!r} is over the limit of {MAX_SIZE // GIB:,} GiB.", "Check its unit.")
    return size


def _sizes(value: object) -> tuple[int, ...]:
    return tuple(map(_size, value if isinstance(value, list) else split_sizes(str(value))))


def _one_of(*choices: str) -> Callable[[object], object]:
    def read(value: object) -> object:
        if value not in choices:
            raise BadInput(f"{value!r} is not one of {', '.join(choices)}.")
        return value

    return read


def _exactly(kind: type, described: str) -> Callable[[object], Any]:
    def read(value: object) -> Any:
        if type(value) is not kind:
            raise BadInput(f"{value!r} is not {described}.")
        return value

    return read


_text = _exactly(str, "text")
_READERS: dict[str, Callable[[Any], object]] = {
    "max-imbalance": lambda value: _number(value, 1, "1.5"),
    "max-peak": _size,
    "fail-on": _one_of("error", "warning", "never"),
    "baseline": _text,
    "max-growth": _percentage,
    "allow-guesses": _exactly(bool, "true or false"),
    "ignore": lambda value: tuple(map(_text, _exactly(list, "a list")(value))),
    "backend": _one_of("auto", "cuda", "simulated"),
    "gpus": _count,
    "ranks": _count,
    "gpu-model": _text,
    "gpu-memory": _sizes,
    "link": _text,
    "network": lambda value: _number(value, 0.1, "100"),
    "calibration": _text,
    "steps": lambda value: value if value == "all" else _count(value, "Give 1 or more, or `all`."),
    "shorten": _count,
    "fake-missing": _exactly(bool, "true or false"),
    "assume": lambda value: tuple(parse_assumption(_text(text)).text for text in _exactly(list, "a list")(value)),
    "timeout": lambda value: _number(value, 0, "600"),
}


def read_settings(given: Mapping[str, object], prefix: str, also_known: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the parsed values by their Python names. `prefix` says, in errors, where a key came from."""
    settings = {}
    for key, value in given.items():
        if key in also_known or value is None:
            continue
        if key not in _READERS:
            (nearest,) = difflib.get_close_matches(key, [*_READERS, *also_known], 1, 0)
            raise BadInput(f"{prefix}{key} is not a setting.", f"Did you mean {nearest}?")
        try:
            settings[key.replace("-", "_")] = _READERS[key](value)
        except BadInput as error:
            raise BadInput(f"{prefix}{key}: {error.cause}", error.way_out) from None
    return settings


@dataclass(frozen=True)
class ProjectConfig:
    folder: Path
    settings: dict[str, Any] = field(default_factory=dict)
    # Each target's words, and the settings that are its own.
    targets: list[tuple[list[str], dict[str, Any]]] = field(default_factory=list)


def find_config() -> ProjectConfig:
    """Read the nearest pyproject.toml with a `[tool.dpdoctor]` table, from here up to the repository's root."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        path = folder / "pyproject.toml"
        # A broken link must not pass for a project with no limits.
        if os.path.lexists(path) and (table := _table_in(path)) is not None:
            return _parse_config(folder, table, f"{path}: tool.dpdoctor.")
        if (folder / ".git").exists():
            break
    return ProjectConfig(Path.cwd())


def _table_in(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SOURCE_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_SOURCE_FILE_BYTES:
        raise BadInput(f"{path} is larger than {format_size(MAX_SOURCE_FILE_BYTES)}, the limit for settings.")
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8.", "Save it as UTF-8, which TOML requires.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not TOML: {error}.") from None
    if misnamed := next(_misnamed_tables(document), None):
        raise BadInput(f"{path}: dpdoctor does not read [{misnamed}].", "Did you mean [tool.dpdoctor]?")
    tool = document.get("tool")
    return tool.get("dpdoctor") if isinstance(tool, dict) else None


def _misnamed_tables(table: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the tables whose names are nearly `tool.dpdoctor`. Their limits would pass unread."""
    for key, value in table.items():
        path = (*above, key)
        if not isinstance(value, dict) or path == ("tool", "dpdoctor"):
            continue
        name = re.sub("^tools?|[^a-z]", "", ".".join(path).lower())
        # pydoctor is another project.
        if name != "pydoctor" and "p" in name and difflib.get_close_matches(name, ["dpdoctor"], 1, 0.8):
            yield ".".join(part if "." not in part else f'"{part}"' for part in path)
        elif name in ("", "dp") and len(path) < 3:
            yield from _misnamed_tables(value, path)


def _parse_config(folder: Path, table: Any, prefix: str) -> ProjectConfig:
    if not isinstance(table, dict) or not isinstance(table.get("targets", []), list):
        raise BadInput(f"{prefix[:-1]} must be a table, and its targets a list.")

    def anchored(settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {key: str(folder / settings[key]) for key in ("baseline", "calibration") if key in settings}

    config = ProjectConfig(folder, anchored(read_settings(table, prefix, ("targets",))))
    for entry in table.get("targets", []):
        own = entry if isinstance(entry, dict) else {"run": entry}
        settings = anchored(read_settings(own, f"{prefix}targets.", ("run",)))
        try:
            config.targets.append((shlex.split(_text(own.get("run"))), settings))
        except (BadInput, ValueError):
            example = '"train.py --batch 8" or {run = "train.py", max-peak = "8GiB"}'
            raise BadInput(f"{prefix}targets has {entry!r}, which is not a target.", f"Write {example}.") from None
    return config
