"""Reads and writes run files."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from dpdoctor.errors import BadInput
from dpdoctor.record import codec
from dpdoctor.record.results import Comparison, Fit, Repair, Saved
from dpdoctor.record.run import Run


def to_json(record: Any) -> str:
    return json.dumps(codec.encode(record), separators=(",", ":"), allow_nan=False) + "\n"


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """Replace `path` in one move, so that a reader or a crash never meets half a file."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "w", encoding="utf-8") as pipe_or_device:
            pipe_or_device.write(text)
        return
    target = os.path.realpath(path)
    draft = f"{target}.{os.getpid()}.part"
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
        if os.path.exists(target):
            os.chmod(draft, os.stat(target).st_mode)
        os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(draft)
        raise


def is_run_file_name(word: str) -> bool:
    """For commands that take either a saved run or a script."""
    return word.lower().endswith((".json", ".json.gz"))


def load_run(path: str | os.PathLike[str]) -> Run:
    saved = load(path)
    if isinstance(saved, Comparison):
        raise BadInput(f"{path} holds a comparison, not one run.", f"Show it with `dpdoctor report {path}`.")
    return saved.run if isinstance(saved, Fit) else saved.after if isinstance(saved, Repair) else saved


def load(path: str | os.PathLike[str]) -> Saved:
    # Imported late: the script's process uses this module too, and only writes.
    from dpdoctor.record.reading import read_saved

    return read_saved(os.fspath(path))
