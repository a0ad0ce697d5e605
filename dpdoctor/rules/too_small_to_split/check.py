"""Splitting the batch costs more than it saves, so one GPU would be as fast."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.advice.speed_code import one_gpu_code
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.frozen_weights_replicated import check as frozen_weights_replicated
from dpdoctor.rules.large_linear import check as large_linear
from dpdoctor.rules.python_bound_replicas import check as python_bound_replicas
from dpdoctor.strategies.dp.speed.estimate import Speed, misses_work
from dpdoctor.strategies.dp.speed.one_gpu import batch_that_pays, one_gpu_would_do
from dpdoctor.units import format_seconds, format_size


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    speed = evidence.speed
    if speed is None or not speed.work.lead.trained or misses_work(evidence.run, speed):
        return
    speed = speed.untuned()
    if not one_gpu_would_do(evidence.run, speed):
        return
    # These name what is to blame, and say how one GPU compares.
    nearer = [large_linear.check, frozen_weights_replicated.check, python_bound_replicas.check]
    if any(found.severity == "warning" for rule in nearer for found in rule(evidence)):
        return
    usage = speed.work.lead.usage
    message = f"{_about_step(speed)} {_about_batch(evidence, speed)}"
    fix, saving = one_gpu_code(evidence.run, usage), max(0.0, speed.data_parallel() - speed.one_gpu())
    yield Diagnosis("warning", usage.wrapper.site, message, fix, saves_seconds=saving, basis="estimated")


def _about_step(speed: Speed) -> str:
    passes, lead = speed.work.passes, speed.work.lead
    copied = [size for one in passes for size in one.copies]
    host = speed.python() + sum(map(speed.planning, passes))
    saved = speed.saved_by_splitting()
    saving = f"{format_seconds(saved)} of" if saved >= 1e-5 else "next to no"
    text = (
        f"A step takes about {format_seconds(speed.data_parallel())} on {lead.replicas} GPUs and "
        f"{format_seconds(speed.one_gpu())} on one. Splitting the batch of {speed.work.batch} saves "
        f"{saving} GPU time, but copying {format_size(sum(copied))} over "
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
    if batch := batch_that_pays(evidence.run, speed):
        return f"Splitting starts to pay at a batch of about {batch:,}."
    return "A larger batch would not make it pay."


RULE = Rule("too-small-to-split", "speed", check)
