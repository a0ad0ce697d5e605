"""Works out a job's speed-up on 1, 2, 4 and 8 GPUs, what bounds it, and the batch at which more GPUs pay."""

from __future__ import annotations

import itertools

from dpdoctor.analysis.phases import lead_process, training_steps
from dpdoctor.analysis.problems import is_whole
from dpdoctor.record.run import Run
from dpdoctor.record.scaling import Scaling, ScalingPoint
from dpdoctor.strategies.dp.speed.bounds import bound_of
from dpdoctor.strategies.dp.speed.jobs import Job, UnknownBound, job_of
from dpdoctor.strategies.dp.speed.one_gpu import MAX_BATCH_FACTOR, WORTHWHILE, fits_one_gpu
from dpdoctor.strategies.dp.speed.step import Step, gain_range

_GPUS = (1, 2, 4, 8)


def scaling_of(run: Run, split: Step | None) -> Scaling | None:
    """Return the curves, given the run's step if a wrapper split the batch. None without a steady training step."""
    if not (run.step_seconds and run.steps > 1 and is_whole(run) and training_steps(lead_process(run))):
        return None
    try:
        job = job_of(run, split)
    except UnknownBound as reason:
        return Scaling(unknown=str(reason))
    counts = sorted({job.gpus, *(gpus for gpus in _GPUS if gpus <= (job.batch or gpus))})
    if len(counts) == 1:
        return None
    curves = {name: [_point(run, job, name, gpus) for gpus in counts] for name in job.replays}
    for name, points in curves.items():
        points[0].fits |= bool(split and fits_one_gpu(run, split))
        for fewer, point in itertools.pairwise(points):
            point.pays_from_batch = _batch_that_pays(job, name, fewer.gpus, point.gpus)
    return Scaling(job.batch, job.gpus, curves)


def _point(run: Run, job: Job, strategy: str, gpus: int) -> ScalingPoint:
    alone, step = (job.replays[strategy](count, 1) for count in (1, gpus))
    is_what_if = gpus != job.gpus or strategy != next(iter(job.replays))
    if run.backend == "simulated":
        low, high = step.seconds_range(is_what_if)
    elif is_what_if:
        # The measured step is known, so only the ratio to it is in doubt.
        low, high = (step.idle_seconds + gain * job.step.busy_seconds for gain in gain_range(step, job.step))
    else:
        low = high = step.seconds
    gains = gain_range(alone, step, most=gpus) if gpus > 1 else [1.0, 1.0]
    least, most = ((alone.idle_seconds + gain * step.busy_seconds) / step.seconds for gain in gains)
    speed_up = min(max(alone.seconds / step.seconds, least), most)
    bound, share = bound_of(step, gpus if strategy == "dp" else 1)
    return ScalingPoint(gpus, step.seconds, (low, high), speed_up, (least, most), bound, share, job.fits(gpus, 1))


def _batch_that_pays(job: Job, strategy: str, fewer: int, gpus: int) -> int | None:
    """Return the smallest doubling or halving of the batch at which `gpus` are worth more than `fewer`."""
    if job.batch is None:
        return None
    # A step from 6 to 8 GPUs cannot gain as much as a doubling.
    worthwhile = 1 + (WORTHWHILE - 1) * min(1, gpus / fewer - 1)

    def pays(factor: float) -> bool:
        before, after = (job.replays[strategy](count, factor).busy_seconds for count in (fewer, gpus))
        return before >= worthwhile * after

    factor = 1.0
    if pays(factor):
        while job.batch * factor / 2 >= gpus and pays(factor / 2):
            factor /= 2
        return round(job.batch * factor)
    while (factor := 2 * factor) <= MAX_BATCH_FACTOR and job.fits(gpus, factor):
        if pays(factor):
            return round(job.batch * factor)
    return None
