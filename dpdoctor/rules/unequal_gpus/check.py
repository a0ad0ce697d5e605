"""The GPUs have different amounts of room, and get equal shares of the batch."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.batch import as_sum, batch_of, rows_of, torch_chunks
from dpdoctor.analysis.devices import room_on
from dpdoctor.analysis.endings import is_cut_short
from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.usage import Usage, under_trainer
from dpdoctor.record.run import Severity, died_of_memory
from dpdoctor.record.trace import Transfer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.dp.memory.room import SAFELY_FULL, Demand, Demands, Split, safest_split, split_of
from dpdoctor.units import format_size

# Rooms closer than this are the same GPU, give or take a desktop.
_ALIKE = 0.9
# Where torch itself warns of unequal GPUs.
_WORTH_A_NOTE = 0.75
_NEARLY_FULL = 0.8

EXAMPLE = """\
from itertools import accumulate
from torch.nn.parallel._functions import Scatter
from torch.utils._pytree import tree_flatten, tree_unflatten

class UnevenDataParallel(torch.nn.DataParallel):
    shares = {shares}

    def split(self, value):
        if not torch.is_tensor(value):
            return [value] * len(self.shares)
        rows, total = value.size(self.dim), sum(self.shares)
        ends = sorted({{-(-rows * end // total) for end in accumulate(self.shares)}})
        sizes = [end - start for start, end in zip([0, *ends], ends)]
        return Scatter.apply(self.device_ids[:len(sizes)], sizes, self.dim, value)

    def scatter(self, inputs, kwargs, device_ids):
        values, layout = tree_flatten((inputs, kwargs))
        calls = zip(*map(self.split, values))
        return zip(*(tree_unflatten(list(call), layout) for call in calls))
"""
WRAP = """\
model = UnevenDataParallel(
    net.cuda({order[0]}), device_ids={order}, output_device={output}, dim={dim})"""


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    # One split serves the whole job, so the wrapper with the most weights speaks for it.
    usage = max(evidence.usages, key=lambda usage: usage.trainable_bytes, default=None)
    batch = batch_of(usage.typical) if usage else None
    if usage is None or batch is None or len(batch.chunks) < 2:
        return
    rooms = {device: room_on(evidence.device(usage.process, device)) for device in batch.chunks}
    likeness = min(rooms.values()) / max(rooms.values())
    if likeness > _ALIKE:
        return
    demands = Demands(evidence.timeline, usage, batch)
    now = split_of(batch.chunks, _with_first(demands, rooms, usage.source_device), rooms)
    best = _best(demands, rooms, batch)
    first = next(iter(best.rows))
    failed = now.fullest > 1 or died_of_memory(usage.trace)
    is_even = list(batch.chunks.values()) == torch_chunks(rows_of(batch), len(rooms))
    # With no room for one row, the trouble is the model's size.
    if not demands.on(first, True, len(rooms) / rows_of(batch)).most_rows(rooms[first]):
        return
    helps = best.fullest < 0.95 * now.fullest or best.fullest <= 1 < now.fullest
    if not helps or not (failed or is_even):
        return
    severity: Severity = "error" if failed else "warning" if now.fullest > _NEARLY_FULL else "note"
    if severity == "note" and likeness > _WORTH_A_NOTE:
        return
    message = _problem(evidence, usage, now, rooms)
    if best.fullest > 1:
        best = _smaller_batch(_with_first(demands, rooms, first), rooms, list(best.rows))
        message += f" No split of {rows_of(batch)} fits; a batch of {sum(best.rows.values())} does."
    peaks = ", ".join(f"{evidence.gpu(usage, device)} at {format_size(peak)}" for device, peak in best.peaks.items())
    message += f" With device_ids={list(best.rows)} and shares of {as_sum(list(best.rows.values()))}, the peaks are "
    message += f"about: {peaks}." + ("" if failed else " That leaves room for a larger batch, but is no faster.")
    fix = _fix(usage, best, rows_of(batch))
    yield Diagnosis(
        severity, usage.wrapper.site, message, fix, basis="estimated" if is_cut_short(usage.trace) else None
    )


def _with_first(demands: Demands, rooms: dict[int, int], first: int) -> dict[int, Demand]:
    return {device: demands.on(device, device == first) for device in rooms}


def _best(demands: Demands, rooms: dict[int, int], batch: Transfer) -> Split:
    order = sorted(rooms, key=lambda device: -rooms[device])
    return safest_split(rows_of(batch), order, _with_first(demands, rooms, order[0]), rooms)


def _smaller_batch(demands: dict[int, Demand], rooms: dict[int, int], order: list[int]) -> Split:
    rows = {device: max(1, demands[device].most_rows(SAFELY_FULL * rooms[device])) for device in order}
    return split_of(rows, demands, rooms)


def _problem(evidence: Evidence, usage: Usage, now: Split, rooms: dict[int, int]) -> str:
    tightest = max(rooms, key=lambda device: now.peaks[device] / rooms[device])
    roomiest = max(rooms, key=lambda device: rooms[device])
    others = evidence.device(usage.process, tightest).other_programs_bytes
    beside = f" beside {format_size(others)} of other programs" if others else ""
    text = (
        f"Split {as_sum(list(now.rows.values()))}, {evidence.gpu(usage, tightest)} needs "
        f"{format_size(now.peaks[tightest])} and has room for {format_size(rooms[tightest])}{beside}"
    )
    if roomiest == tightest:
        return f"{text}."
    return f"{text}, while {evidence.gpu(usage, roomiest)} has room for {format_size(rooms[roomiest])}."


def _fix(usage: Usage, split: Split, rows: int) -> str:
    order, total = list(split.rows), sum(split.rows.values())
    prose = f"Use a batch of {total}. " if total != rows else ""
    if len(order) == 1:
        return comment(f"{prose}The others have no room for one sample: run with CUDA_VISIBLE_DEVICES={order[0]}.")
    if any(output.got_gradient and output.shape.sizes == (usage.replicas,) for output in usage.typical.outputs):
        prose += "Weigh each GPU's loss by its share, since a plain mean() no longer does. "
    if under_trainer(usage.trace):
        prose += "Trainer builds the wrapper, so set torch.nn.DataParallel = UnevenDataParallel before trainer.train()."
        return f"{comment(prose)}\n{EXAMPLE.format(shares=[split.rows.get(gpu, 1) for gpu in usage.wrapper.devices])}"
    if order[0] != usage.source_device:
        prose += f"The model moves to GPU {order[0]}: leave it there, and list that GPU first in its other wrappers. "
    prose += f"In place of the wrapper{at(usage.wrapper.site)}, where `net` is the module that it wraps:"
    output = usage.source_device if usage.wrapper.output_device is None else usage.wrapper.output_device
    wrap = WRAP.format(order=order, output=output, dim=usage.wrapper.dim)
    return "\n".join([comment(prose), EXAMPLE.format(shares=list(split.rows.values())), wrap])


RULE = Rule("unequal-gpus", "memory", check)
