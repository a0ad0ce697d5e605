"""Reads and writes run files."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from dpdoctor.errors import BadInput
from dpdoctor.record import codec
from dpdoctor.record.results import STRATEGIES, Comparison, Fit, Repair
from dpdoctor.record.run import FORMAT, Run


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


def load_run(path: str | os.PathLike[str]) -> Run:
    saved = load(path)
    if isinstance(saved, Comparison):
        raise BadInput(f"{path} holds a comparison, not one run.", f"Show it with `dpdoctor report {path}`.")
    return saved.run if isinstance(saved, Fit) else saved.after if isinstance(saved, Repair) else saved


def load(path: str | os.PathLike[str]) -> Run | Comparison | Fit | Repair:
    way_out = "Make one with `dpdoctor profile --json FILE`."
    try:
        with open(path, "rb") as file:
            data = json.loads(file.read())
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise BadInput(f"{path} is not a run file: it is not JSON, or it was cut short.", way_out) from None
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1 or not {"backend", "runs", "run", "patch"} & data.keys():
        raise BadInput(f"{path} is JSON, but not a run file.", way_out)
    if version > FORMAT:
        raise BadInput(f"{path} has format {version}, and this dpdoctor reads up to {FORMAT}.", "Upgrade dpdoctor.")
    try:
        saved: Run | Comparison | Fit | Repair
        if "runs" in data:
            saved = codec.decode(Comparison, data)
            runs = list(saved.runs.values())
            if not runs or not saved.arms.keys() <= saved.runs.keys() <= STRATEGIES.keys():
                raise codec.Malformed(f"should be among {', '.join(STRATEGIES)}", "runs")
        elif "patch" in data:
            saved = codec.decode(Repair, data)
            runs = [saved.before, saved.after]
        elif "run" in data:
            saved = codec.decode(Fit, data)
            runs = [saved.run]
        else:
            saved = codec.decode(Run, data)
            runs = [saved]
        for run in runs:
            _check_references(run)
    except codec.Malformed as error:
        raise BadInput(f"{path} is damaged: {error}.", way_out) from None
    return saved


def _check_references(run: Run) -> None:
    """The places and numbers by which one part of a run points at another."""
    if any(share.device not in range(len(run.devices)) for phase in run.phases for share in phase.devices):
        raise codec.Malformed("names a GPU that is not there", "phases")
    seen = {view for device in run.devices for view in device.seen_as.items()}
    had = {(process, index) for process, trace in enumerate(run.processes) for index in range(len(trace.gpus))}
    if seen != had or any(min(d.peak_allocated_bytes, d.peak_reserved_bytes) < 0 for d in run.devices):
        raise codec.Malformed("does not match the processes", "devices")
    if any(row.bytes not in range(device.peak_allocated_bytes + 1) for device in run.devices for row in device.at_peak):
        raise codec.Malformed("has a row that does not fit its peak", "devices.at_peak")
    if run.speed_up is not None and len(run.speed_up) != 2:
        raise codec.Malformed("should have 2 items", "speed_up")
