"""Checks that a saved result's keys agree with each other, which no annotation can say. Reports rely on it."""

from __future__ import annotations

from dpdoctor.record.results import Comparison, Repair, Saved, runs_in
from dpdoctor.record.run import Run
from dpdoctor.strategies.registry import STRATEGIES


def check_consistency(saved: Saved) -> None:
    """Raise ValueError, with the key's path, at the first contradiction."""
    if isinstance(saved, Comparison):
        _require(saved.runs.keys() <= STRATEGIES.keys(), f"Expected keys among {', '.join(STRATEGIES)}", "$.runs")
        _require(saved.arms.keys() <= saved.runs.keys(), "A run that is named is not there", "$.arms")
    if isinstance(saved, Repair) and any(attempt.applied for attempt in saved.attempts):
        _require(bool(saved.before.devices and saved.after.devices), "A run with no GPU is patched", "$.attempts")
    for path, run in runs_in(saved).items():
        _check_run(run, path)


def _check_run(run: Run, path: str) -> None:
    _require(run.setup.strategy in (None, *STRATEGIES), "The strategy is not known", f"{path}.setup.strategy")
    curves = run.scaling.curves if run.scaling else {}
    _require(curves.keys() <= STRATEGIES.keys(), "The strategy is not known", f"{path}.scaling.curves")
    counts = sorted({1, *(point.gpus for points in curves.values() for point in points)})
    are_alike = all([point.gpus for point in points] == counts for points in curves.values())
    _require(are_alike, "The curves do not rise from one GPU alike", f"{path}.scaling.curves")
    seen = sorted(view for device in run.devices for view in device.seen_as.items())
    had = [(process, index) for process, trace in enumerate(run.processes) for index in range(len(trace.gpus))]
    matches = seen == had and all(device.seen_as for device in run.devices)
    _require(matches, "The GPUs do not match the processes", f"{path}.devices")
    named = {share.device for phase in run.phases for share in phase.devices}
    _require(named <= set(range(len(run.devices))), "A GPU that is named is not there", f"{path}.phases")
    for place, device in enumerate(run.devices):
        is_there = device.same_as is None or device.same_as < len(run.devices)
        _require(is_there, "A GPU that is named is not there", f"{path}.devices[{place}].same_as")
        adds_up = sum(row.bytes for row in device.at_peak) == device.peak_allocated_bytes
        _require(adds_up, "The rows do not add up to peak_allocated_bytes", f"{path}.devices[{place}].at_peak")
    for place, trace in enumerate(run.processes):
        indices, process = [gpu.index for gpu in trace.gpus], f"{path}.processes[{place}]"
        _require(indices == list(range(len(indices))), "The GPUs are not numbered from 0", f"{process}.gpus")
        named = {block.device for block in trace.blocks}
        _require(named <= set(indices), "A GPU that is named is not there", f"{process}.blocks")


def _require(holds: bool, problem: str, path: str) -> None:
    if not holds:
        raise ValueError(f"{problem} - at `{path}`")
