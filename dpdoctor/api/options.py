"""Reads the target and the keywords that the API's functions share."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from dpdoctor.commands.config import read_settings
from dpdoctor.commands.targets import Request
from dpdoctor.errors import BadInput
from dpdoctor.record.files import is_run_file_name

Path = str | os.PathLike[str]
# A script or a notebook, or the words of a command.
Script = Path | Sequence[object]


class RunKeywords(TypedDict, total=False):
    """The command line's options, by their Python names."""

    backend: Literal["auto", "cuda", "simulated"]
    gpus: int | None
    ranks: int | None
    gpu_model: str | None
    gpu_memory: str | None
    link: str | None
    network: float | None
    calibration: Path | None
    steps: int | Literal["all"] | None
    shorten: int | None
    values: Literal["plausible", "real"]
    ignore: Sequence[str]
    timeout: float | None
    allow_writes: bool
    fake_missing: bool
    assume: Sequence[str]


class CheckKeywords(RunKeywords, total=False):
    max_imbalance: float | None
    max_peak: str | None
    fail_on: Literal["error", "warning", "never"] | None
    baseline: Path | None
    max_growth: str | None
    allow_guesses: bool


def request_for(script: Script, args: Sequence[object]) -> Request:
    if isinstance(args, str):
        raise BadInput("args is a list of words, not text.", 'For example: ["--batch", "64"]')
    if isinstance(script, str | os.PathLike):
        return Request([os.fspath(script), *map(str, args)])
    words = [str(word) for word in (*script, *args)]
    is_command = words and not words[0].startswith("-") and not is_run_file_name(words[0])
    return Request(["--", *words]) if is_command else Request.from_words(words)


def settings_from(keywords: Mapping[str, Any], known: type = RunKeywords) -> dict[str, Any]:
    """Return the keywords that were given, checked as the command line checks them, by their names in `Options`."""
    for name in sorted(keywords.keys() - known.__annotations__.keys()):
        raise TypeError(f"got an unexpected keyword argument {name!r}; there are {', '.join(known.__annotations__)}")
    given = {name.replace("_", "-"): _as_in_settings(value) for name, value in keywords.items()}
    # A project's settings cannot hold these two.
    settings = read_settings(given, "", also_known=("allow-writes", "values"))
    if "allow_writes" in keywords:
        settings["allow_writes"] = bool(keywords["allow_writes"])
    if "values" in keywords:
        if keywords["values"] not in ("plausible", "real"):
            raise BadInput(f"values: {keywords['values']!r} is not one of plausible, real.")
        settings["real_values"] = keywords["values"] == "real"
    return settings


def _as_in_settings(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else value
