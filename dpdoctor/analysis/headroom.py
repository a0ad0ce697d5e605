"""Says how close a run comes to its GPUs' limits."""

from __future__ import annotations

from dpdoctor.analysis.devices import full_peak, room_on
from dpdoctor.record.run import Device, Run

# Of a GPU's room. Above this, a small error in the prediction or other fragmentation can decide whether a job fits.
TIGHT = 0.95


def top_of(device: Device) -> int:
    """Return the most that the GPU may have to hold at once: its whole need, or the top of its range.

    Reserved memory and cudnn.benchmark's trials do not count, since both shrink when memory is short.
    """
    return max(full_peak(device), device.peak_range_bytes[1] if device.peak_range_bytes else 0)


def fill_of(device: Device) -> float:
    return top_of(device) / room_on(device)


def fullest(run: Run) -> Device:
    """Return the GPU that is nearest to its limit, or furthest past it."""
    return max(run.devices, key=fill_of)


def is_tight(run: Run) -> bool:
    return fill_of(fullest(run)) > TIGHT
