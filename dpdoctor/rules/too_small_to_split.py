"""Splitting the batch costs more than it saves, so one GPU would be as fast.

## What it finds
A training step whose copies and Python overheads use up the GPU time that splitting saves, so that it gains
under 15% even on a fast host with the other faults cured. It stays silent
if the batch might not fit on one GPU.

## Why it matters
The overheads depend on the model, and the saving on the batch. With a small batch, or an RNN, whose time steps
take as long for half a batch as for a whole one, the other GPUs are taken and give nothing back.

## Example
```python
model = nn.DataParallel(nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))).cuda()
scores = model(torch.rand(64, 784))
```

## Cure
Use one GPU, with `device_ids=[0]` or `CUDA_VISIBLE_DEVICES=0`. Or raise the batch to the size that the finding
gives, and the learning rate to suit.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dpdoctor.analysis.advice.speed_code import one_gpu_code
from dpdoctor.analysis.speed.estimate import FAVOURABLE, Speed, misses_work
from dpdoctor.analysis.speed.workload import Ops, Workload
from dpdoctor.record.run import Device
from dpdoctor.rules import frozen_weights_replicated, large_linear, python_bound_replicas
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.units import format_seconds, format_size

# A smaller speed-up than this is not worth a second GPU.
_WORTHWHILE = 1.15
_LARGER_BATCHES = [2**power for power in range(1, 15)]


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    speed = evidence.speed
    if speed is None or not speed.work.lead.trained or misses_work(evidence.run, speed):
        return
    speed = speed.untuned()
    at_best = speed.doing(_all_inside(speed.work)).under(FAVOURABLE)
    if max(speed.gain(), at_best.gain()) >= _WORTHWHILE or not _fits_one_gpu(evidence, speed):
        return
    # These name what is to blame, and say how one GPU compares.
    nearer = [large_linear.check, frozen_weights_replicated.check]
    if speed.one_gpu() / speed.ddp() >= _WORTHWHILE:
        nearer.append(python_bound_replicas.check)
    if any(found.severity == "warning" for rule in nearer for found in rule(evidence)):
        return
    usage = speed.work.lead.usage
    message = f"{_about_step(speed)} {_about_batch(evidence, speed)}"
    fix, saving = one_gpu_code(evidence.run, usage), max(0.0, speed.data_parallel() - speed.one_gpu())
    yield Diagnosis("warning", usage.wrapper.site, message, fix, saves_seconds=saving, basis="estimated")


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


def _devices(evidence: Evidence, speed: Speed) -> list[Device]:
    lead = speed.work.lead
    return [evidence.device(lead.usage.process, device) for device in lead.call.devices]


def _room(device: Device) -> int:
    return (device.limit_bytes or device.total_bytes) - device.peak_allocated_bytes


def _activations(speed: Speed) -> float:
    """An upper bound: all that the forward passes make."""
    return sum(one.ops.bytes for one in speed.work.passes) + speed.work.uploaded_bytes


def _fits_one_gpu(evidence: Evidence, speed: Speed) -> bool:
    home, *others = _devices(evidence, speed)
    added = min(_activations(speed) * (1 - 1 / (len(others) + 1)), sum(gpu.peak_allocated_bytes for gpu in others))
    return added < _room(home) and not any(trace.out_of_memory for trace in evidence.run.processes)


def _about_step(speed: Speed) -> str:
    passes, lead = speed.work.passes, speed.work.lead
    copied = [size for one in passes for size in one.copies]
    host = speed.python() + sum(map(speed.planning, passes))
    text = (
        f"A step takes about {format_seconds(speed.data_parallel())} on {lead.replicas} GPUs and "
        f"{format_seconds(speed.one_gpu())} on one. Splitting the batch of {speed.work.batch} saves "
        f"{format_seconds(speed.saved_by_splitting())} of GPU time, but copying {format_size(sum(copied))} over "
        f"{speed.costs.link.name} takes {format_seconds(sum(map(speed.link, copied)))} and running the replicas takes "
        f"the host {format_seconds(host)}."
    )
    recurrence = sum(map(speed.recurrence, passes))
    if recurrence > speed.one_gpu() / 4:
        longest = max((layer for one in passes for layer in one.layers), key=lambda layer: layer.cells)
        text += (
            f" {longest.type} `{longest.path}` runs {longest.cells:,} cells (time steps × layers × directions) one "
            f"after another: {format_seconds(recurrence)} that a smaller chunk does not shorten."
        )
    return text


def _about_batch(evidence: Evidence, speed: Speed) -> str:
    room = min(map(_room, _devices(evidence, speed))) * speed.work.lead.replicas
    for scale in _LARGER_BATCHES:
        if (scale - 1) * _activations(speed) > room:
            break
        if replace(speed, scale=scale).gain() >= _WORTHWHILE:
            return f"Splitting starts to pay at a batch of about {scale * speed.work.batch:,}."
    return "A larger batch would not make it pay."


RULE = Rule("too-small-to-split", "speed", check)
