"""Says how far estimated times are from measured ones. Every range in a report comes from this table."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

# The factor, either way, within which each part of a step lies in nine cases of ten. See docs/speed-up.md.
KERNELS_OF_A_MEASURED_GPU = 1.15
KERNELS_BY_RATED_FIGURES = 1.25
HOST = 1.7
LINKS = 1.4
# Without peer access, the motherboard decides more than the GPUs do.
LINKS_THROUGH_THE_HOST = 3.3
# Of replaying a step with a change, such as another number of GPUs, against running it so.
WHAT_IF = 1.1

# The keys of the models whose kernels were timed.
MEASURED_GPUS = ("h200",)


class Factors(NamedTuple):
    """Factors on the times of a step's parts."""

    kernels: float = 1.0
    host: float = 1.0
    links: float = 1.0
    # On cuDNN's planning of convolutions, beyond the host's factor.
    planning: float = 1.0


def range_of(
    estimate: Callable[[Factors], float], gpu_model: str, is_what_if: bool = False, through_host: bool = False
) -> tuple[float, float]:
    """Return the low and the high end of a time, or of a ratio of times, that `estimate` works out under given factors.

    Each part is made wrong by its error in turn, so it counts as far as it bounds the step. The parts' errors are
    taken to be independent, so their logarithms add in squares.
    """
    kernels = KERNELS_OF_A_MEASURED_GPU if gpu_model in MEASURED_GPUS else KERNELS_BY_RATED_FIGURES
    links = LINKS_THROUGH_THE_HOST if through_host else LINKS
    centre = estimate(Factors())
    moves = [
        max(abs(math.log(estimate(Factors(**{part: factor})) / centre)) for factor in (error, 1 / error))
        for part, error in {"kernels": kernels, "host": HOST, "links": links}.items()
    ]
    spread = math.exp(math.hypot(*moves, math.log(WHAT_IF) * is_what_if))
    return centre / spread, centre * spread
