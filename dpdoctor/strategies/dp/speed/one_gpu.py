"""Whether a job is worth splitting at its batch, or at a larger one."""

from __future__ import annotations

from dataclasses import replace

from dpdoctor.record.run import Device, Run
from dpdoctor.strategies.dp.speed.estimate import FAVOURABLE, Speed
from dpdoctor.strategies.dp.speed.workload import Ops, Workload

# A smaller speed-up than this is not worth a second GPU.
WORTHWHILE = 1.15
_LARGER_BATCHES = [1 << power for power in range(1, 15)]


def one_gpu_would_do(run: Run, speed: Speed) -> bool:
    """The batch fits there, and splitting gains little even on a fast host with the other faults cured."""
    at_best = speed.doing(_all_inside(speed.work)).under(FAVOURABLE)
    return max(speed.gain(), at_best.gain()) < WORTHWHILE and _fits_one_gpu(run, speed)


def batch_that_pays(run: Run, speed: Speed) -> int | None:
    """None if memory would run out first."""
    room = min(map(_spare, _devices(run, speed))) * speed.work.lead.replicas
    for scale in _LARGER_BATCHES:
        if (scale - 1) * _activations(speed) > room:
            break
        if replace(speed, scale=scale).gain() >= WORTHWHILE:
            return scale * speed.work.batch
    return None


def _all_inside(work: Workload) -> Workload:
    """As the memory rules would have it: one wrapper around everything, the loss too, and no wait for uploads."""
    outside = work.outside_forward.bytes + work.outside_backward.bytes
    return replace(
        work,
        passes=[replace(one, scattered_bytes=0, gathered_bytes=0) for one in work.passes],
        uploaded_bytes=0,
        backward=Ops(work.backward.count, work.backward.bytes + outside),
        outside_forward=Ops(work.outside_forward.count),
        outside_backward=Ops(work.outside_backward.count),
    )


def _fits_one_gpu(run: Run, speed: Speed) -> bool:
    home, *others = _devices(run, speed)
    added = min(_activations(speed) * (1 - 1 / (len(others) + 1)), sum(gpu.peak_allocated_bytes for gpu in others))
    return added < _spare(home) and not any(trace.out_of_memory for trace in run.processes)


def _devices(run: Run, speed: Speed) -> list[Device]:
    lead = speed.work.lead
    by_number = {device.seen_as.get(lead.usage.process): device for device in run.devices}
    return [by_number[number] for number in lead.call.devices]


def _spare(device: Device) -> int:
    return (device.limit_bytes or device.total_bytes) - device.peak_allocated_bytes


def _activations(speed: Speed) -> float:
    """An upper bound: all that the forward passes make."""
    return sum(one.ops.bytes for one in speed.work.passes) + speed.work.uploaded_bytes
