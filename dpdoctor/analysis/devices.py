"""Merges the processes' views into one figure for each GPU, and breaks each peak down."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence

from dpdoctor.analysis.categories import category_of
from dpdoctor.analysis.stages import add_stage_peaks
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Device, Holding, Run
from dpdoctor.record.trace import Block, Gpu, Trace

_Identity = tuple[str, str, int]


def merge_devices(traces: Sequence[Trace]) -> list[Device]:
    """Return each GPU with its processes added up. They may number it differently, so its UUID identifies it."""
    views: dict[_Identity, list[tuple[int, Gpu]]] = defaultdict(list)
    for process, trace in enumerate(traces):
        twins: Counter[str | None] = Counter()
        shifted = [gpu for index in trace.shifted_gpus for gpu in trace.gpus if gpu.index == index] or trace.gpus
        used_as = {gpu.index: shifted[(place - trace.gpu_shift) % len(shifted)] for place, gpu in enumerate(shifted)}
        for physical in trace.gpus:
            gpu = used_as.get(physical.index, physical)
            views[trace.host, physical.uuid or "", twins[physical.uuid]].append((process, gpu))
            twins[physical.uuid] += 1
    devices = []
    for host in dict.fromkeys(host for host, _, _ in views):
        on_host = [seen for identity, seen in views.items() if identity[0] == host]
        numbers = [max(seen, key=lambda view: len(traces[view[0]].gpus))[1].index for seen in on_host]
        if len(set(numbers)) < len(numbers):
            # Each process was shown only its own GPU.
            numbers = list(range(len(numbers)))
        for index, seen in sorted(zip(numbers, on_host, strict=True), key=lambda pair: pair[0]):
            devices.append(_device(index, host, seen, traces))
    return devices


def with_repeats(device: Device, traces: Sequence[Trace], process: int, times: int) -> Device:
    """Return the GPU as it would be if this many processes used it as the given one does."""
    repeats = device.repeats | {process: times}
    views = [(p, traces[p].gpus[index]) for p, index in device.seen_as.items() for _ in range(repeats.get(p, 1))]
    if traces[process].gpus[device.seen_as[process]].peak_allocated_bytes:
        device = _device(device.index, device.host, views, traces)
    device.repeats = repeats
    return device


def _device(index: int, host: str, views: list[tuple[int, Gpu]], traces: Sequence[Trace]) -> Device:
    gpus = [gpu for _, gpu in views]
    device = Device(
        index,
        host,
        gpus[0].name,
        gpus[0].total_bytes,
        peak_allocated_bytes=sum(gpu.peak_allocated_bytes for gpu in gpus),
        peak_reserved_bytes=sum(gpu.peak_reserved_bytes for gpu in gpus),
        uuid=gpus[0].uuid,
        limit_bytes=gpus[0].limit_bytes,
        seen_as={process: gpu.index for process, gpu in views},
    )
    device.in_job = any(gpu.index in _devices_given(traces[process]) for process, gpu in views)
    if any(gpu.benchmark_peak_bytes for gpu in gpus):
        device.benchmark_peak_bytes = sum(gpu.benchmark_peak_bytes or gpu.peak_allocated_bytes for gpu in gpus)
    if any(gpu.late_reserved_bytes for gpu in gpus):
        device.late_reserved_bytes = sum(gpu.late_reserved_bytes or gpu.peak_reserved_bytes for gpu in gpus)
    if any(gpu.benchmark_top_bytes for gpu in gpus):
        device.benchmark_top_bytes = sum(gpu.benchmark_top_bytes or gpu.peak_allocated_bytes for gpu in gpus)
    blocks = [block for process, gpu in views for block in blocks_at_peak(traces[process], gpu)]
    device.at_peak = _holdings(blocks, device.peak_allocated_bytes)
    process, largest = max(views, key=lambda view: view[1].peak_allocated_bytes)
    if largest.peak_tick is not None and not largest.peaked_in_light_step:
        spans = traces[process].spans
        span = spans[bisect.bisect_right(spans, largest.peak_tick, key=lambda span: span.start) - 1]
        device.peak_step, device.peak_phase, device.peak_stage = span.step, span.phase, span.stage
    add_stage_peaks(device, [(traces[process], gpu) for process, gpu in views])
    return device


def _devices_given(trace: Trace) -> set[int]:
    wrapped = {device for wrapper in trace.wrappers for device in wrapper.devices}
    return wrapped | {device for call in trace.calls for device in call.devices}


def blocks_at_peak(trace: Trace, gpu: Gpu) -> list[Block]:
    tick = gpu.peak_tick
    if tick is None:
        return []
    return [
        block
        for block in trace.blocks
        if block.device == gpu.index and block.born <= tick and (block.died is None or block.died > tick)
    ]


def _holdings(blocks: list[Block], peak: int) -> list[Holding]:
    groups: dict[tuple[str, Site | None], list[Block]] = defaultdict(list)
    for block in blocks:
        groups[category_of(block), block.site].append(block)
    rows = []
    for (category, site), group in groups.items():
        largest = max(group, key=lambda block: block.requested)
        file, line = site or (None, None)
        rows.append(Holding(category, sum(block.requested for block in group), file, line, len(group), largest.shape))
    # The allocator's own counter is the authority, and the rows must add up to it.
    unexplained = peak - sum(block.size for block in blocks)
    rounding = sum(block.size - block.requested for block in blocks) + min(unexplained, 0)
    if rounding < 0:
        return [Holding("unattributed", peak)]
    rows += [Holding("rounding", rounding), Holding("unattributed", max(unexplained, 0))]
    return sorted((row for row in rows if row.bytes), key=lambda row: -row.bytes)


def imbalance(peaks: Sequence[float], in_job: Sequence[bool]) -> float | None:
    """Return the highest peak over the mean of the job's other GPUs."""
    if not peaks:
        return None
    highest = max(range(len(peaks)), key=lambda place: peaks[place])
    others = [peak for place, peak in enumerate(peaks) if in_job[place] and place != highest]
    return round(peaks[highest] / (sum(others) / len(others)), 3) if any(others) else None


def highest(run: Run) -> Device:
    return max(run.devices, key=lambda device: device.peak_allocated_bytes)


def gpu_label(run: Run, device: Device) -> str:
    several_hosts = len({found.host for found in run.devices}) > 1
    return f"{device.host} GPU {device.index}" if several_hosts else f"GPU {device.index}"


def full_peak(device: Device) -> int:
    """Return the GPU's peak or, where memory ran out, what the whole step would have taken."""
    return device.needed_bytes or device.peak_allocated_bytes


def room_on(device: Device) -> int:
    """Return the bytes that the allocator may take."""
    if device.limit_bytes is not None:
        return device.limit_bytes
    return max(1, device.total_bytes - (device.other_programs_bytes or 0) - (device.context_bytes or 0))


def by_category(device: Device) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for row in device.at_peak:
        sizes[row.category] += row.bytes
    return sizes
