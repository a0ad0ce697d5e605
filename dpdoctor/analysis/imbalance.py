"""Says what one GPU holds that others do not, from the attribution at their peaks."""

from __future__ import annotations

from dataclasses import dataclass

from dpdoctor.analysis.devices import by_category, gpu_label, highest
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Device, Run
from dpdoctor.units import format_size

# Below this imbalance, GPUs are called balanced.
BALANCED = 1.15
_MAX_CATEGORIES = 3


@dataclass(frozen=True)
class Excess:
    category: str
    bytes: int
    # The line that holds most of it.
    site: Site | None


def excesses(device: Device, references: list[Device]) -> list[Excess]:
    """Return how much more of each category this GPU holds than the references do on average, the most first."""
    more = by_category(device)
    for reference in references:
        for row in reference.at_peak:
            more[row.category] -= row.bytes // len(references)
    # The references hold the same weights as replicas, so the originals are no excess.
    copies = max(0, -more["replica"])
    for category in ("parameter", "buffer"):
        copied = min(copies, max(0, more[category]))
        more[category] -= copied
        copies -= copied
    largest = {row.category: row for row in sorted(device.at_peak, key=lambda row: row.bytes)}
    found = [
        Excess(category, more[category], Site(row.file, row.line) if row.file and row.line else None)
        for category, row in largest.items()
    ]
    return sorted(found, key=lambda excess: -excess.bytes)


@dataclass(frozen=True)
class Imbalance:
    # The highest peak less the mean of the job's other GPUs.
    gap: int
    # The category that accounts for most of the gap.
    leading: Excess
    sentence: str


def imbalance_of(run: Run) -> Imbalance | None:
    """Return the cause of the run's imbalance, or None if its GPUs are balanced."""
    if run.imbalance is None or run.imbalance < BALANCED:
        return None
    top = highest(run)
    others = [device for device in run.devices if device.in_job and device is not top]
    if not others or not top.at_peak:
        return None
    gap = top.peak_allocated_bytes - sum(device.peak_allocated_bytes for device in others) // len(others)
    leading, *rest = excesses(top, others)
    named = [leading, *(excess for excess in rest if excess.bytes >= gap / 10)][:_MAX_CATEGORIES]
    parts = [
        f"{format_size(excess.bytes)} of {excess.category}" + (" ({}:{})".format(*excess.site) if excess.site else "")
        for excess in named
    ]
    sentence = f"{gpu_label(run, top)} peaks {format_size(gap)} above the others. It holds more by {', '.join(parts)}"
    if sum(excess.bytes for excess in named) > 1.1 * gap:
        sentence += "; the others hold more of the rest"
    return Imbalance(gap, leading, sentence + ".")
