"""Splitting the batch costs more than it saves, so one GPU would be as fast."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.usage import Usage, is_trained, under_trainer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.frozen_weights_replicated import check as frozen_weights_replicated
from dpdoctor.rules.large_linear import check as large_linear
from dpdoctor.rules.python_bound_replicas import check as python_bound_replicas
from dpdoctor.strategies.dp.speed.one_gpu import batch_size, batch_that_pays, one_gpu_would_do
from dpdoctor.strategies.dp.speed.step import COPYING_PHASES, Step
from dpdoctor.units import format_seconds, format_size


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    step = evidence.step
    if step is None or not step.is_complete or not is_trained(step.lead[1]):
        return
    # Tuning has a rule of its own, and would dwarf every other cost.
    if not one_gpu_would_do(evidence.run, step.untuned()):
        return
    # These name what is to blame, and say how one GPU compares.
    nearer = [large_linear.check, frozen_weights_replicated.check, python_bound_replicas.check]
    if any(found.severity == "warning" for rule in nearer for found in rule(evidence)):
        return
    usage, _ = step.lead
    message = f"{_about_step(step)} {_about_batch(evidence, step)}"
    fix, saving = _fix(usage), step.saving(step.on_one_gpu())
    yield Diagnosis("warning", usage.wrapper.site, message, fix, saves_seconds=saving, basis="estimated")


def _about_step(step: Step) -> str:
    alone, work = step.on_one_gpu(), step.total()
    saved = alone.total().kernel_seconds - work.kernel_seconds
    saving = f"{format_seconds(saved)} of" if saved >= 1e-5 else "next to no"
    text = (
        f"A step takes {format_seconds(step.seconds)} on {step.replicas} GPUs, and would take about "
        f"{format_seconds(alone.seconds)} on one. Splitting the batch of {batch_size(step)} saves "
        f"{saving} GPU time, but copying {format_size(sum(stage.moved_bytes for stage in step.stages))} over "
        f"{step.links.nccl_link.name} takes {format_seconds(work.link)} and running the replicas takes "
        f"the host {format_seconds(step.total('apply', *COPYING_PHASES).host_seconds)}."
    )
    longest = max((x for usage, _ in step.calls for x in usage.wrapper.layers), key=lambda x: x.cells, default=None)
    if longest and longest.cells and work.cells > alone.busy_seconds / 4:
        text += (
            f" {longest.type} `{longest.path}` runs {longest.cells:,} cells (time steps × layers × directions) one "
            f"after another: {format_seconds(work.cells)} that a smaller chunk does not shorten."
        )
    return text


def _about_batch(evidence: Evidence, step: Step) -> str:
    if batch := batch_that_pays(evidence.run, step.untuned()):
        tunes = any(stage.tunes and stage.work.plans for stage in step.stages)
        subject = "With cudnn.benchmark off, splitting" if tunes else "Splitting"
        return f"{subject} starts to pay at a batch of about {batch:,}."
    return "A larger batch would not make it pay."


def _fix(usage: Usage) -> str:
    one_gpu = f"Run the script with CUDA_VISIBLE_DEVICES={usage.source_device}"
    if under_trainer(usage.trace):
        return comment(f"{one_gpu}, and multiply per_device_train_batch_size by {usage.replicas} to keep the batch.")
    if usage.wrapper.kind != "DataParallel":
        # A script that names its GPUs would fail if it were shown only one.
        return comment(f"Give device_ids=[{usage.source_device}] to the call{at(usage.wrapper.site)}.")
    return comment(
        f"Give device_ids=[{usage.source_device}] to the wrapper{at(usage.wrapper.site)}, and to any other around the "
        "same weights. It then splits nothing, and checkpoints keep their keys. The loss must be on that GPU too."
    )


RULE = Rule("too-small-to-split", "speed", check)
