"""Decides which steps are light, and times them.

A light step records no memory and no phases, so its time is the script's own. Only a step that repeats the one before
may be light, since the record has everything about it already. At the first sign that it does not, the hooks come back.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence

from dpdoctor.backends.base import Backend, Stamp
from dpdoctor.record.light_steps import LightStep, LightSteps, Obstacle
from dpdoctor.tracker.timing import seconds_between

# The two steps before it must have repeated each other.
FIRST_LIGHT_STEP = 7
_SECONDS_IN_ALL = 3.0
_MIN_STEPS, _MAX_STEPS = 4, 32
# Beside a longer step the hooks cost little, and more steps would cost much.
_MAX_STEP_SECONDS = 2.0
_MAX_MARKS = 256


class LightStepTimer:
    """Compares steps by their marks: the points that they pass, their phases, and the shapes of their batches."""

    def __init__(self, backend: Backend, record: LightSteps) -> None:
        self._backend, self._record = backend, record
        # The last step that may be light. None until the timed steps have ended.
        self.last: int | None = None
        self._marks: list[Hashable] = []
        self._expected: list[Hashable] = []
        # Those of the steps whose phases were timed. A light step must be like them.
        self._timed_marks: list[list[Hashable]] = []
        self._usage: object = None
        # For each light step: its number, its start, and the start and end of each fetch.
        self._stamps: list[tuple[int, Stamp, list[Stamp]]] = []

    def needs_marks(self, step: int) -> bool:
        return self.last is None or step <= self.last

    def mark(self, mark: Hashable) -> bool:
        """Add a mark to the step, and return whether the timed steps had the same one in that place."""
        place = len(self._marks)
        if place <= _MAX_MARKS:
            self._marks.append(mark)
        return place < len(self._expected) and self._expected[place] == mark

    def timed_step_ended(self) -> None:
        self._timed_marks.append(self._marks)

    def begin_step(self) -> None:
        self._marks = []

    def plan(self, step_seconds: float, is_steady: bool, most_steps: float, agree: Callable[[int], int]) -> None:
        """Decide up to which step the run tries for light steps. Ranks must `agree`, or one would wait for another."""
        self.last, self._expected = 0, self._timed_marks[-1]
        room = most_steps - FIRST_LIGHT_STEP + 1
        obstacle: Obstacle | None = None
        if room < _MIN_STEPS:
            obstacle = "few"
        elif not is_steady or self._timed_marks[0] != self._expected or len(self._expected) > _MAX_MARKS:
            obstacle = "unlike"
        elif step_seconds > _MAX_STEP_SECONDS:
            obstacle = "slow"
        wanted = min(room, _MAX_STEPS, max(_MIN_STEPS, _SECONDS_IN_ALL / max(step_seconds, 1e-6)))
        self.last = agree(0 if obstacle else FIRST_LIGHT_STEP + int(wanted) - 1)
        self._record.obstacle = obstacle or ("few" if self.last else "unlike")

    def may_follow(self, step: int, usage: object) -> bool:
        """Return whether the step after this hooked one may be light. `usage` is what this one did to the allocator."""
        is_like_the_timed = self._marks == self._expected
        repeats, self._usage = is_like_the_timed and usage == self._usage, usage if is_like_the_timed else None
        if not FIRST_LIGHT_STEP <= step + 1 < (self.last or 0):
            return False
        self._record.obstacle = "few" if repeats else "unlike"
        return repeats

    @property
    def stamps_needed(self) -> int:
        return (self.last or 0) * (1 + 2 * self._expected.count("data"))

    def begin(self, step: int) -> None:
        self._stamps.append((step, self._backend.stamp(), []))

    def step_ended(self, step: int) -> bool:
        """Note the end of a light step, and return whether the next is light too."""
        if len(self._marks) != len(self._expected):
            return False
        self.begin(step + 1)
        return step < (self.last or 0)

    def note_fetch(self) -> None:
        """Note that a fetch begins or ends."""
        self._stamps[-1][2].append(self._backend.stamp())

    def end(self) -> None:
        """Record the times of the light steps that came to their end. This may wait for the devices."""
        stamps, self._stamps, self._usage = self._stamps, [], None
        for (step, start, fetches), (_, end, _) in itertools.pairwise(stamps):
            data = sum(self._seconds(pair) for pair in zip(fetches[::2], fetches[1::2], strict=False))
            self._record.steps.append(LightStep(step, self._seconds((start, end)), data))

    def _seconds(self, stamps: Sequence[Stamp]) -> float:
        return seconds_between(*self._backend.read(stamps))
