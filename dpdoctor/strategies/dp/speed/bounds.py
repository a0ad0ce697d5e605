"""Finds the part of a step that bounds it."""

from __future__ import annotations

from dataclasses import replace

from dpdoctor.record.scaling import Bound
from dpdoctor.record.work import BATCH_TIMES, HOST_TIMES, Work
from dpdoctor.strategies.dp.speed.step import COPYING_PHASES, Stage, Step

# Each part is shortened by this much, to see how far the step follows.
_NUDGE = 0.02


def bound_of(step: Step, replicas: int) -> tuple[Bound, float]:
    """Return the part that takes most of the step, and its share. Work that other work hides has no share.

    The kernels that more GPUs divide bound it only if they take half. `replicas` is 1 unless it is a DataParallel step.
    """
    seconds: dict[Bound, float] = {"data": step.loading_seconds, "host": step.idle_seconds - step.loading_seconds}
    parts = [_parts(stage, replicas) for stage in step.stages]
    for bound in dict.fromkeys(bound for each in parts for bound in each):
        stages = [
            stage._replace(work=_shortened(stage.work, each.get(bound, {})))
            for stage, each in zip(step.stages, parts, strict=True)
        ]
        saved = step.busy_seconds - replace(step, stages=stages).busy_seconds
        seconds[bound] = seconds.get(bound, 0.0) + saved / _NUDGE
    if seconds.get("kernels", 0.0) < step.seconds / 2:
        seconds.pop("kernels", None)
    bound = max(seconds, key=seconds.__getitem__)
    return bound, min(1.0, seconds[bound] / step.seconds)


def _shortened(work: Work, fractions: dict[str, float]) -> Work:
    return replace(work, **{name: getattr(work, name) * (1 - _NUDGE * part) for name, part in fractions.items()})


def _parts(stage: Stage, replicas: int) -> dict[Bound, dict[str, float]]:
    """Return the times that belong to each part, with the fraction of each that does."""
    parts: dict[Bound, dict[str, float]] = {
        "host": dict.fromkeys(HOST_TIMES, 1.0),
        "link": {"link": 1.0},
        "uploads": {"host_copies": 1.0},
    }
    kernels = dict.fromkeys((*BATCH_TIMES, "fixed", "cells"), 1.0)
    if stage.phase == "optimizer":
        parts["optimizer"] = kernels
    elif stage.phase in COPYING_PHASES:
        parts["link"] |= kernels
    elif replicas > 1 and stage.phase not in ("apply", "backward"):
        parts["outside-wrapper"] = kernels
    else:
        inside = {name: _inside(stage, name, replicas) for name in BATCH_TIMES}
        parts["kernels"], parts["small-kernels"] = inside, {"fixed": 1.0, "cells": 1.0}
        parts["outside-wrapper"] = {name: 1 - part for name, part in inside.items()}
    return parts


def _inside(stage: Stage, name: str, replicas: int) -> float:
    """Return the replica's fraction of a kernel time. Backward also runs through any layers outside the wrapper."""
    busiest, whole = getattr(stage.work, name), getattr(stage.unsplit, name)
    if replicas == 1 or stage.phase == "apply" or not busiest:
        return 1.0
    return float(min(1.0, (whole - busiest) / (replicas - 1) / busiest))
