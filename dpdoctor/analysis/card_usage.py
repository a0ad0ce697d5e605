"""Splits what nvidia-smi shows into the allocator's share, CUDA's context and other programs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from dpdoctor.record.cards import CardUsage, bare_uuid
from dpdoctor.record.run import Run


def add_card_usage(run: Run, usage: Mapping[str, CardUsage]) -> None:
    sharers = Counter(device.uuid for device in run.devices)
    by_uuid = {bare_uuid(uuid): card for uuid, card in usage.items()}
    for device in run.devices:
        card = by_uuid.get(bare_uuid(device.uuid or ""))
        if card is None or sharers[device.uuid] > 1:
            continue
        device.nvml_peak_bytes = card.peak.used_bytes
        device.other_programs_bytes = card.others_in(card.peak)
        # Read when the allocator's reserve is known to the byte: as the tracker saved its record.
        traces = [(run.processes[process], index) for process, index in device.seen_as.items()]
        last = card.at(min(trace.saved_at for trace, _ in traces))
        reserved = sum(trace.gpus[index].reserved_bytes for trace, index in traces)
        context = last.used_bytes - card.others_in(last) - reserved
        device.context_bytes = context if context >= 0 else None
    if run.shares_one_card:
        run.notes.append("These GPUs are one physical GPU shown as several, so NVML has no figure for each.")
    elif any(device.nvml_peak_bytes is None for device in run.devices) and usage:
        run.notes.append("NVML does not list the UUIDs of some GPUs, so they have no NVML figure.")
