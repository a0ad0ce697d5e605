"""What a saved result must keep to beyond its types. It is checked once, so that no report needs guards."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from dpdoctor.record.codec import Malformed
from dpdoctor.record.results import STRATEGIES, Comparison, Fit, Repair, Saved
from dpdoctor.record.run import Device, Run
from dpdoctor.record.trace import Trace

_LONGEST_SECONDS = 1e9

# Whether it holds, the key that it is about, and what is wrong there if it does not.
_Condition = tuple[bool, str, str]


def runs_in(saved: Saved) -> dict[str, Run]:
    """By their keys in the file."""
    if isinstance(saved, Comparison):
        return {f"runs.{name}": run for name, run in saved.runs.items()}
    if isinstance(saved, Repair):
        return {"before": saved.before, "after": saved.after}
    return {"run": saved.run} if isinstance(saved, Fit) else {"": saved}


def validate(saved: Saved) -> None:
    for holds, place, problem in _conditions(saved):
        if not holds:
            raise Malformed(problem, place)


def _conditions(saved: Saved) -> Iterator[_Condition]:
    """Each may rely on those before it."""
    if isinstance(saved, Comparison):
        names = f"should be among {', '.join(STRATEGIES)}"
        yield bool(saved.runs) and saved.runs.keys() <= STRATEGIES.keys(), "runs", names
        yield saved.arms.keys() <= saved.runs.keys(), "arms", "names a run that is not there"
    if isinstance(saved, Repair) and any(attempt.applied for attempt in saved.attempts):
        yield bool(saved.before.devices and saved.after.devices), "attempts", "has a patch for a run with no GPU"
    for key, run in runs_in(saved).items():
        yield from _under(key, _of_run(run))


def _under(key: str, conditions: Iterable[_Condition]) -> Iterator[_Condition]:
    return ((holds, f"{key}.{place}" if key else place, problem) for holds, place, problem in conditions)


def _of_run(run: Run) -> Iterator[_Condition]:
    seen = sorted(view for device in run.devices for view in device.seen_as.items())
    had = [(process, index) for process, trace in enumerate(run.processes) for index in range(len(trace.gpus))]
    yield seen == had and all(device.seen_as for device in run.devices), "devices", "does not match the processes"
    yield run.speed_up is None or len(run.speed_up) == 2, "speed_up", "should have 2 items"
    shares = [share for phase in run.phases for share in phase.devices]
    yield _among([share.device for share in shares], run.devices), "phases", "names a GPU that is not there"
    times = [*(phase.seconds for phase in run.phases), *(share.seconds or 0 for share in shares)]
    yield _are_times(times), "phases", "has a time that is out of range"
    for place, device in enumerate(run.devices):
        yield from _under(f"devices.{place}", _of_device(device))
    for place, trace in enumerate(run.processes):
        yield from _under(f"processes.{place}", _of_trace(trace))


def _of_device(device: Device) -> Iterator[_Condition]:
    yield device.peak_reserved_bytes >= 0, "peak_reserved_bytes", "is negative"
    sizes = [row.bytes for row in device.at_peak]
    adds_up = sum(sizes) == device.peak_allocated_bytes and min(sizes, default=0) >= 0
    yield adds_up, "at_peak", "does not add up to peak_allocated_bytes"


def _of_trace(trace: Trace) -> Iterator[_Condition]:
    yield all(gpu.index == place for place, gpu in enumerate(trace.gpus)), "gpus", "is not numbered from 0"
    yield _among({block.device for block in trace.blocks}, trace.gpus), "blocks", "names a GPU that is not there"
    yield all(block.size >= 0 for block in trace.blocks), "blocks", "has a negative size"
    times = (seconds for span in trace.spans for seconds in (span.seconds, *span.device_seconds.values()))
    yield _are_times(times), "spans", "has a time that is out of range"


def _among(places: Iterable[int], items: list[Any]) -> bool:
    return all(0 <= place < len(items) for place in places)


def _are_times(times: Iterable[float]) -> bool:
    return all(0 <= seconds < _LONGEST_SECONDS for seconds in times)
