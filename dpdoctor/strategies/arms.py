"""What `compare` asks of a strategy's compare.py, which defines a subclass of `StrategyArm` named `Arm`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from dpdoctor.record.results import Comparison
from dpdoctor.record.run import Run
from dpdoctor.strategies.base import Conversion


@dataclass
class StrategyArm:
    """Runs the script under one strategy, and works out the figures that only that strategy knows."""

    # It starts several copies of the script.
    has_ranks: ClassVar[bool] = False

    # The run of the script as it is written.
    original: Run
    # Runs the script under a conversion. With True, each rank gets its share of the batch among its arguments.
    run_converted: Callable[[Conversion, bool], Run]
    # The script takes its batch size as an argument.
    takes_batch: bool

    def run(self) -> Run:
        raise NotImplementedError

    def moved_bytes(self, run: Run) -> int:
        """Return the bytes that cross between GPUs in a step."""
        return 0

    def estimated_speed_up(self, centre: float | None) -> list[float]:
        """Return the low and high end of the speed-up over one GPU, around `centre` if that is known, or nothing."""
        return []

    def add_details(self, comparison: Comparison, is_users_port: bool) -> None:
        """Add what only this strategy has to a comparison in which its run trained."""
