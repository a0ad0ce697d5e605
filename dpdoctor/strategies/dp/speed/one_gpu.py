"""Whether a job is worth splitting at its batch, or at a larger one."""

from __future__ import annotations

from dataclasses import replace

from dpdoctor.analysis.batch import rows_of
from dpdoctor.record.run import Device, Run
from dpdoctor.record.work import BATCH_TIMES
from dpdoctor.strategies.dp.speed.step import FAVOURABLE, WEIGHT_PHASES, Stage, Step

# A smaller speed-up than this is not worth a second GPU.
WORTHWHILE = 1.15
MAX_BATCH_FACTOR = 1 << 14
_LARGER_BATCHES = [1 << power for power in range(1, MAX_BATCH_FACTOR.bit_length())]


def one_gpu_would_do(run: Run, step: Step) -> bool:
    """Return whether the batch fits there, and splitting gains little even on a fast host with other faults fixed."""
    at_best = replace(step, stages=[_all_inside(stage, step.replicas) for stage in step.stages]).under(FAVOURABLE)
    return max(step.gain(), at_best.gain()) < WORTHWHILE and fits_one_gpu(run, step)


def batch_size(step: Step) -> int:
    inputs = step.calls[0][1].inputs
    return rows_of(inputs[0]) if inputs else 0


def batch_that_pays(run: Run, step: Step) -> int | None:
    """Return the first doubling of the batch at which splitting pays, or None if memory would run out first."""
    room, activations = spare_bytes(run, step) * step.replicas, activation_bytes(step)
    for factor in _LARGER_BATCHES:
        if (factor - 1) * activations > room:
            break
        if step.with_batch(factor).gain() >= WORTHWHILE:
            return factor * batch_size(step)
    return None


def fits_one_gpu(run: Run, step: Step) -> bool:
    source_device, *others = _devices(run, step)
    added = min(activation_bytes(step) * (1 - 1 / step.replicas), sum(gpu.peak_allocated_bytes for gpu in others))
    return added < spare_on(source_device) and not any(trace.out_of_memory for trace in run.processes)


def _all_inside(stage: Stage, replicas: int) -> Stage:
    """Return the stage as the memory rules would have it: all work in one wrapper, and no wait for uploads."""
    unsplit = replace(stage.unsplit, host_copies=0.0)
    even = {name: getattr(unsplit, name) / replicas for name in BATCH_TIMES}
    link = stage.work.link if stage.phase in WEIGHT_PHASES else 0.0
    return stage._replace(work=replace(stage.work, host_copies=0.0, link=link, **even), unsplit=unsplit)


def _devices(run: Run, step: Step) -> list[Device]:
    usage, call = step.lead
    by_number = {device.seen_as.get(usage.process): device for device in run.devices}
    return [by_number[number] for number in call.devices]


def spare_bytes(run: Run, step: Step) -> int:
    """Return the memory that the fullest of the wrapper's GPUs has left."""
    return min(map(spare_on, _devices(run, step)))


def spare_on(device: Device) -> int:
    return (device.limit_bytes or device.total_bytes) - device.peak_allocated_bytes


def activation_bytes(step: Step) -> int:
    """Return an upper bound: the inputs, and all that the forward passes make."""
    calls = {call.id for _, call in step.calls}
    made = (block for block in step.lead[0].trace.blocks if block.phase == "apply" and block.call in calls)
    inputs = sum(tensor.bytes for _, call in step.calls for tensor in call.inputs)
    return inputs + sum(block.requested for block in made if block.role not in ("scratch", "workspace"))
