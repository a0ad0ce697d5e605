"""Describes how a job's step would change with the number of GPUs. docs/speed-up.md explains the keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

from dpdoctor.record.constraints import duration, within
from dpdoctor.record.limits import MAX_RANKS

Bound = Literal["kernels", "small-kernels", "host", "link", "uploads", "data", "outside-wrapper", "optimizer"]


@dataclass
class ScalingPoint:
    """The step at the job's global batch, on one number of GPUs."""

    gpus: Annotated[int, within(ge=1, le=MAX_RANKS)]
    step_seconds: Annotated[float, duration()]
    step_range_seconds: tuple[Annotated[float, duration()], Annotated[float, duration()]]
    # Over one GPU.
    speed_up: Annotated[float, within(ge=0, le=MAX_RANKS)]
    speed_up_range: tuple[Annotated[float, within(ge=0, le=MAX_RANKS)], Annotated[float, within(ge=0, le=MAX_RANKS)]]
    # The part that takes most of the step, and its share.
    bound: Bound
    bound_share: Annotated[float, within(ge=0, le=1)]
    # False if the batch may not fit on so few GPUs.
    fits: bool
    # The global batch from which these GPUs are worth more than the point before. None if no batch that fits is.
    pays_from_batch: int | None = None


@dataclass
class Scaling:
    # The global batch, where the record shows it.
    batch: int | None = None
    # The GPUs that the job ran on.
    gpus: int | None = None
    # By the strategy's name, the job's own first. Each starts at one GPU.
    curves: dict[str, Annotated[list[ScalingPoint], within(min_length=2)]] = field(default_factory=dict)
    # Why there are no curves.
    unknown: str | None = None
