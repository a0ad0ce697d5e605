"""Splits what nvidia-smi shows into the allocator's share, CUDA's context and other programs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from dpdoctor.record.physical_gpus import NvmlUsage, bare_uuid
from dpdoctor.record.run import Run


def add_nvml_usage(run: Run, usage: Mapping[str, NvmlUsage]) -> None:
    sharers = Counter(device.uuid for device in run.devices)
    by_uuid = {bare_uuid(uuid): sampled for uuid, sampled in usage.items()}
    for device in run.devices:
        sampled = by_uuid.get(bare_uuid(device.uuid or ""))
        if sampled is None or sharers[device.uuid] > 1:
            continue
        device.nvml_peak_bytes = sampled.peak.used_bytes
        device.other_programs_bytes = sampled.others_in(sampled.peak)
        # Read when the allocator's reserve is known to the byte: as the tracker saved its record.
        traces = [(run.processes[process], index) for process, index in device.seen_as.items()]
        last = sampled.at(min(trace.saved_at for trace, _ in traces))
        reserved = sum(trace.gpus[index].reserved_bytes for trace, index in traces)
        context = last.used_bytes - sampled.others_in(last) - reserved
        device.context_bytes = context if context >= 0 else None
    if run.shares_one_gpu:
        run.notes.append("These GPUs are one physical GPU shown as several, so NVML has no figure for each.")
    elif any(device.nvml_peak_bytes is None for device in run.devices) and usage:
        run.notes.append("NVML does not list the UUIDs of some GPUs, so they have no NVML figure.")
