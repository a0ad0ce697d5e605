"""Profiles a script, or opens a saved run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal

from dpdoctor.api.result import Result
from dpdoctor.commands.config import read_settings
from dpdoctor.commands.interruption import unless_interrupted
from dpdoctor.commands.plan import Options
from dpdoctor.commands.profile import profile_with_patches
from dpdoctor.errors import BadInput
from dpdoctor.launch.target import parse_target
from dpdoctor.record.files import load_run


def profile(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    backend: Literal["auto", "cuda", "simulated"] = "auto",
    gpus: int | None = None,
    gpu_model: str | None = None,
    gpu_memory: str | None = None,
    link: str | None = None,
    steps: int | Literal["all"] | None = None,
    shorten: int | None = None,
    ignore: Sequence[str] = (),
    timeout: float | None = None,
    allow_writes: bool = False,
) -> Result:
    """Run a script in a process of its own, as `dpdoctor profile` does.

    Bad input raises `DpdoctorError`. A script that fails is a result, with its `error` set.
    """
    if isinstance(args, str) or isinstance(ignore, str):
        raise BadInput("args and ignore are lists of words, not text.", 'For example: ["--batch", "64"]')
    given = {
        "backend": backend, "gpus": gpus, "gpu-model": gpu_model, "gpu-memory": gpu_memory, "link": link,
        "steps": steps, "shorten": shorten, "ignore": list(ignore), "timeout": timeout,
    }  # fmt: skip
    options = Options(**read_settings(given, ""), allow_writes=allow_writes)
    run = profile_with_patches(parse_target([os.fspath(script), *map(str, args)]), options, lambda text: None)
    return Result(unless_interrupted(run))


def load(path: str | os.PathLike[str]) -> Result:
    """Open a run file."""
    return Result(load_run(path))
