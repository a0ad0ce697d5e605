"""Describes the steps that were timed with the tracker's hooks off."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

from dpdoctor.record.constraints import duration

# The run was to record every step; its epoch was too short; a step took too long; or the steps did not repeat.
Obstacle = Literal["all-recorded", "few", "slow", "unlike"]


@dataclass
class LightStep:
    step: int
    seconds: Annotated[float, duration()]
    # The part of it in which the host and the GPUs waited for a loader.
    data_seconds: Annotated[float, duration()] = 0.0


@dataclass
class LightSteps:
    steps: list[LightStep] = field(default_factory=list)
    # Why there are not more of them.
    obstacle: Obstacle = "few"
