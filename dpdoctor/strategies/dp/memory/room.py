"""Finds how much memory a chunk of any size needs, and the split that fits best."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from dpdoctor.analysis.endings import is_cut_short
from dpdoctor.analysis.layers import weight_bytes
from dpdoctor.analysis.memory.optimizers import state_bytes
from dpdoctor.analysis.timeline import Blocks, Timeline, joined
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.trace import Transfer
from dpdoctor.strategies.dp.memory.chunks import is_lasting_workspace, per_batch, per_chunk

# Of a GPU's room: the allocator reserves more than the peak.
SAFELY_FULL = 0.9
# A backward pass adds about this much to what the forward pass saved.
_BACKWARD_MARGIN = 1.05


@dataclass(frozen=True)
class Demand:
    """One GPU's memory at each moment of the run: a fixed part, and a part for each row of its chunk."""

    fixed: npt.NDArray[np.float64]
    per_row: npt.NDArray[np.float64]

    def peak(self, rows: int) -> float:
        return float((self.fixed + rows * self.per_row).max(initial=0))

    def most_rows(self, room: float) -> int:
        if self.peak(1) > room:
            return 0
        growing = self.per_row > 0.5
        return int(((room - self.fixed[growing]) / self.per_row[growing]).min(initial=1 << 30))


def _demand_of(blocks: Blocks) -> Demand:
    """Return the demand of `blocks`, which has a column `per_row` beside `size` for the fixed part."""
    blocks = blocks[blocks["born"] < blocks["died"]]
    order = np.argsort(np.concatenate([blocks["died"], blocks["born"]]), kind="stable")
    fixed, per_row = (np.concatenate([-blocks[name], blocks[name]])[order].cumsum() for name in ("size", "per_row"))
    return Demand(fixed, per_row)


def peak_of(blocks: Blocks) -> float:
    return _demand_of(blocks.assign(per_row=0.0)).peak(0)


class Demands:
    """What each GPU of a wrapper would need as the first of `device_ids`, or as a later one."""

    def __init__(self, timeline: Timeline, usage: Usage, split: Transfer) -> None:
        self._usage, self._rows = usage, split.chunks
        blocks = timeline.blocks[usage.rows(timeline.blocks)].assign(per_row=0.0)
        whole, chunked = per_batch(blocks), per_chunk(blocks, usage.trace)
        self._whole, self._chunked, self._fixed = blocks[whole], blocks[chunked], blocks[~(whole | chunked)]

    def on(self, device: int, is_first: bool, batch_share: float = 1.0) -> Demand:
        """Return a GPU's demand. `batch_share` scales what holds the whole batch, which stays where it is now."""
        whole = self._whole[self._whole["device"] == device]
        whole = whole.assign(size=whole["size"] * batch_share)
        if is_cut_short(self._usage.trace):
            return self._from_forward(is_first, peak_of(whole))
        model = list(self._rows)[0 if is_first else 1]
        return _demand_of(joined(whole, self._fixed[self._fixed["device"] == model], self._by_row(model)))

    def _by_row(self, device: int) -> Blocks:
        blocks = self._chunked[self._chunked["device"] == device]
        return blocks.assign(per_row=blocks["size"] / self._rows[device], size=0.0)

    def _from_forward(self, is_first: bool, whole: float) -> Demand:
        """Estimate the demand from the weights, and from what a row cost the replica that got furthest."""
        usage = self._usage
        per_row = max(_demand_of(self._by_row(device)).peak(1) for device in self._rows) * _BACKWARD_MARGIN
        workspaces = self._fixed[is_lasting_workspace(self._fixed)].groupby("device")["size"].sum()
        held = weight_bytes(usage.wrapper.layers) + max(workspaces, default=0) + whole
        held += state_bytes(usage.trace) if is_first else 0
        gradients = usage.trainable_bytes * (2 if is_first else 1) * usage.typical.with_gradients
        return Demand(np.array([held, held + gradients], dtype=float), np.array([per_row, 0.0]))


@dataclass(frozen=True)
class Split:
    """Rows and peaks by device, in the order of `device_ids`."""

    rows: dict[int, int]
    peaks: dict[int, float]
    # The fullest GPU's peak, as a fraction of its room.
    fullest: float


def split_of(rows: Mapping[int, int], demands: Mapping[int, Demand], rooms: Mapping[int, int]) -> Split:
    peaks = {device: demands[device].peak(count) for device, count in rows.items()}
    return Split(dict(rows), peaks, max(peak / rooms[device] for device, peak in peaks.items()))


def safest_split(total: int, order: Sequence[int], demands: Mapping[int, Demand], rooms: Mapping[int, int]) -> Split:
    """Return the split that leaves the fullest GPU the most room. A GPU too small for one row is left out."""
    usable = [device for device in order if device == order[0] or demands[device].most_rows(rooms[device])][:total]
    rows, step = dict.fromkeys(usable, 1), max(1, total // 512)

    def next_fill(device: int) -> tuple[float, int, int]:
        return round(demands[device].peak(rows[device] + step) / rooms[device], 6), rows[device], device

    queue = sorted(map(next_fill, usable))
    while (left := total - sum(rows.values())) > 0:
        device = queue[0][-1]
        rows[device] += min(step, left)
        heapq.heapreplace(queue, next_fill(device))
    return split_of(rows, demands, rooms)
