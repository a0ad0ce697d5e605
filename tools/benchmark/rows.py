"""What a row of the benchmark is, and the figures that it gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    # The most that the value may be. None for a figure shown only for comparison.
    goal: float | None
    unit: str = "×"
    # Beside a ratio of wall times, which a busy machine disturbs more.
    cpu_ratio: float | None = None

    @property
    def holds(self) -> bool:
        return self.goal is None or self.value <= self.goal


@dataclass(frozen=True)
class Row:
    name: str
    # Takes the number of repeats. Its one-line docstring is the row's help.
    measure: Callable[[int], Iterable[Figure]]
    # Why this machine cannot run the row, if it cannot.
    obstacle: Callable[[], str | None] = lambda: None
