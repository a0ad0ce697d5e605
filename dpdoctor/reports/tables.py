"""The tables of one run's report."""

from __future__ import annotations

import re

from dpdoctor.analysis.batch import as_sum
from dpdoctor.analysis.devices import highest
from dpdoctor.record.run import Device, Holding, Phase, Run
from dpdoctor.reports import communication, wording
from dpdoctor.reports.timed_steps import source_of_times
from dpdoctor.reports.view import Table
from dpdoctor.strategies.registry import MODEL_PHASES, phases_of
from dpdoctor.units import MIB, format_seconds, format_shape, format_size

_MAX_HOLDINGS = 7
_MAX_INPUTS = 4
_MAX_SPLITS = 6


def holdings(run: Run) -> Table:
    top = highest(run)
    others = [device for device in run.devices if device is not top and device.peak_allocated_bytes]

    def elsewhere(row: Holding) -> list[str]:
        same = [
            r.bytes
            for d in others
            for r in d.at_peak
            if (r.category, r.file, r.line) == (row.category, row.file, row.line)
        ]
        return [format_size(sum(same) / len(others)) if same else "-"] if others else []

    shown = [row for row in top.at_peak[:_MAX_HOLDINGS] if row.bytes >= top.peak_allocated_bytes / 100]
    with_shapes = any(row.shape for row in shown)
    rows = [
        [
            row.category,
            format_size(row.bytes),
            *elsewhere(row),
            wording.place(row.file, row.line),
            *([_shape(row)] if with_shapes else []),
        ]
        for row in shown
    ]
    when = wording.peak_moment(top)
    label = wording.gpu_label(run, top)
    sizes = [label, "others"] if others else [label]
    headers = ["", *sizes, "line", *(["largest"] if with_shapes else [])]
    if rest := top.peak_allocated_bytes - sum(row.bytes for row in shown):
        rows.append(["all else", format_size(rest), *[""] * (len(headers) - 2)])
    return Table(f"What {label} holds at its peak{when}", headers, rows, range(1, 1 + len(sizes)), 1 + len(sizes))


def _shape(row: Holding) -> str:
    # One dimension is a flat buffer, whose length says nothing.
    return "" if row.shape is None or len(row.shape.sizes) < 2 else "×".join(map(str, row.shape.sizes))


def totals(run: Run) -> Table:
    """Return the figures that add up to what nvidia-smi shows."""
    measured = run.backend == "cuda"

    def mib(size: int | None) -> str:
        return "?" if size is None else f"{size / MIB:,.0f}"

    rows: list[list[str]] = []
    alike: list[list[Device]] = []
    for device in (device for device in run.devices if device.peak_reserved_bytes or device.nvml_peak_bytes):
        outside = [device.context_bytes, device.other_programs_bytes] if measured else [device.context_bytes]
        total = None if None in outside else device.peak_reserved_bytes + sum(filter(None, outside))
        figures = [device.peak_allocated_bytes, device.peak_reserved_bytes, *outside, total]
        row = [mib(figure) for figure in ([*figures, device.nvml_peak_bytes] if measured else figures)]
        if rows and rows[-1] == row and (alike[-1][-1].host, alike[-1][-1].index + 1) == (device.host, device.index):
            alike[-1].append(device)
        else:
            rows.append(row)
            alike.append([device])
    labels = [wording.gpu_label(run, same[0]) + (f"-{same[-1].index}" if len(same) > 1 else "") for same in alike]
    headers = [
        "allocated",
        "reserved",
        *(["+ context", "+ others", "= total", "nvidia-smi"] if measured else ["+ context (est.)", "= total"]),
    ]
    if all(device.context_bytes is None for device in run.devices):
        headers, rows = headers[:2], [row[:2] for row in rows]
    labelled = [[label, *row] for label, row in zip(labels, rows, strict=True)]
    needed = wording.card_needed(run)
    return Table("Peaks, in MiB", ["", *headers], labelled, range(1, 7), notes=[needed] if needed else [])


def chunks(run: Run) -> Table | None:
    """Return each different way in which a call split its inputs."""
    rows: dict[tuple[str, ...], None] = {}
    for call in (call for trace in run.processes for call in trace.calls if len(call.devices) > 1):
        for tensor in call.inputs[:_MAX_INPUTS]:
            origin = "host" if tensor.device is None else f"GPU {tensor.device}"
            split = as_sum(tensor.chunks.values()) + (f" on dim {tensor.dim}" if tensor.dim else "")
            name = re.sub(r"^kwargs\['(.*?)']", r"\1", tensor.path)
            rows[wording.place_of(call.site), name, format_shape(tensor.shape.sizes), origin, split] = None
    if not rows:
        return None
    headers = ["call", "input", "shape", "from", "chunks"]
    notes = [f"and {len(rows) - _MAX_SPLITS} more"] if len(rows) > _MAX_SPLITS else []
    return Table("How the inputs were split", headers, list(rows)[:_MAX_SPLITS], location_column=0, notes=notes)


def phases(run: Run) -> Table | None:
    step = run.step_seconds
    if not step:
        return None
    rows = [
        [phase.name, format_seconds(phase.seconds), _share(phase.seconds / step), _bytes(run, phase)]
        for phase in run.phases
        if phase.name not in ("data", "forward", "other") or phase.bytes or phase.seconds >= step / 200
    ]
    which = "The first step, with its start-up," if run.steps == 1 else "A step"
    likely = f", likely {wording.seconds_range(run.step_range_seconds)}" if run.step_range_seconds else ""
    title = f"{which} takes {format_seconds(step)}{likely} ({wording.time_basis(run)})"
    # Older files have no curves.
    ends = None if run.scaling else run.speed_up
    notes = [f"Estimated speed-up over one GPU: {wording.factor_range(ends)}."] if ends else []
    if notes and run.one_gpu_seconds:
        notes[0] += f" A step there would take about {format_seconds(run.one_gpu_seconds)}."
    return Table(title, [""] * 4, rows, range(1, 3), notes=[*source_of_times(run), *communication.notes(run), *notes])


def _share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction > 0.005 else "<1%"


def _bytes(run: Run, phase: Phase) -> str:
    shares = [share for share in phase.devices if share.bytes]
    if not shares:
        return ""
    low, high = (format_size(pick(share.bytes or 0 for share in shares)) for pick in (min, max))
    verb = (
        "kept on" if phase.name in MODEL_PHASES else "from" if phase.name in phases_of("outputs", "gradients") else "to"
    )
    gpus = wording.gpu_label(run, run.devices[shares[0].device]) if len(shares) == 1 else f"each of {len(shares)} GPUs"
    return f"{high if low == high else f'{low} to {high}'} {verb} {gpus}"
