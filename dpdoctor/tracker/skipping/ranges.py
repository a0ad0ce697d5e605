"""Skips the middle of a `for` loop over a range, as a script has that makes its own batches.

The loop's iterator is on the interpreter's own stack, out of reach. So the frame jumps back to the loop's first line,
as a debugger can make it, and for that one evaluation `range` gives only the rest.
"""

from __future__ import annotations

import ast
import builtins
import warnings
from dataclasses import dataclass
from types import FrameType
from typing import Any

from dpdoctor.compat import frames
from dpdoctor.record.skipping import FIRST_STEPS, SkippedLoop
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.skipping import growth
from dpdoctor.tracker.skipping.job import Epoch, Job
from dpdoctor.tracker.stack import source
from dpdoctor.tracker.stack.variables import Scope, local_variables
from dpdoctor.tracker.watchers.base import Watcher


@dataclass
class _Iteration:
    frame_id: int
    numbers: range
    epoch: Epoch
    # How many steps the process had made at the loop's first line.
    steps: int


class Ranges(Watcher):
    """Follows the innermost loop around each forward pass."""

    def __init__(self, session: Session, job: Job) -> None:
        super().__init__(session)
        self._job = job
        # By the file and the line of the `for`.
        self._iterations: dict[tuple[str, int], _Iteration] = {}

    def pass_began(self, stack: list[FrameType]) -> None:
        frame, loop = next(
            ((frame, loops[-1]) for frame in stack if (loops := source.loops_around(frame))), (None, None)
        )
        if (
            frame is None
            or loop is None
            or loop in self._job.outer_loops
            or not frames.user_file(frame.f_code.co_filename)
        ):
            return
        place = frame.f_code.co_filename, loop.lineno
        known = self._iterations.get(place)
        if known is not None and known.frame_id == id(frame) and frame.f_trace is not None:
            return
        numbers = _range_of(loop, frame)
        if numbers is not None and len(numbers) > FIRST_STEPS:
            self._iterations[place] = _Iteration(id(frame), numbers, self._job.begin(len(numbers)), self._job.steps)
            self._job.lines.follow(frame)

    def at_line(self, frame: FrameType, is_leaving: bool) -> BaseException | None:
        if is_leaving:
            self._iterations = {key: found for key, found in self._iterations.items() if found.frame_id != id(frame)}
        place, job = (frame.f_code.co_filename, frame.f_lineno), self._job
        if (iteration := self._iterations.get(place)) is None or iteration.frame_id != id(frame):
            return None
        if (loop := source.fetching_loop([frame])) is None:
            # The loop begins anew, or has ended.
            del self._iterations[place]
            return None
        epoch = iteration.epoch
        # The timed steps are not followed.
        epoch.fetches, iteration.steps = epoch.fetches + max(1, job.steps - iteration.steps), job.steps
        # A loader inside the loop is skipped first. Only late loops without training are skipped at all.
        has_to_wait = (
            any(other.is_awaited for other in job.epochs if other is not epoch)
            if epoch.trains
            else job.steps < FIRST_STEPS
        )
        taken = job.before_fetch(epoch, has_to_wait)
        if epoch.fetches >= len(iteration.numbers):
            del self._iterations[place]
        return self._skip(iteration, int(taken), loop, frame) if taken else None

    def _skip(self, iteration: _Iteration, taken: int, loop: ast.For, frame: FrameType) -> BaseException | None:
        epoch, job = iteration.epoch, self._job
        now = growth.take_sample(self._session, epoch.fetches)
        vary, grows = growth.shapes_vary(*epoch.samples, now), job.counts_as_growing(epoch, now)
        # Such a loop may unroll an RNN or generate text, and then every round counts.
        if not epoch.trains and (job.last_pass_had_gradients or vary):
            return None
        # The last batch may be short, and what has been carried counts once a whole one has run beside it.
        ran = epoch.fetches + 1 + (grows or job.is_rank)
        skipped = SkippedLoop(frames.user_site(), epoch.trains, taken, ran, vary)
        job.skipped.latest = "training" if epoch.trains else "validation"
        if error := job.note_skip(epoch, skipped, now):
            return error
        epoch.fetches += taken - ran
        _go_on_from(epoch.fetches, loop, frame, iteration.numbers)
        return None


def _range_of(loop: source.Loop, frame: FrameType) -> range | None:
    """Return the range that the loop iterates over, if the loop can be made to go on from a later index."""
    if not isinstance(loop, ast.For) or loop.iter.end_lineno != loop.lineno or loop.body[0].lineno == loop.lineno:
        return None
    if {"range", "enumerate"} & frame.f_globals.keys():
        return None
    with local_variables(frame) as names:
        scope, node = Scope(frame, names), _innermost(loop.iter)
        is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        is_progress_bar = not isinstance(node, ast.Call) and hasattr(scope.value(node), "iterable")
        return source.range_in(node, scope) if is_call or is_progress_bar else None


def _innermost(node: ast.expr) -> ast.expr:
    while isinstance(node, ast.Call) and source.name_of(node) in ("enumerate", "tqdm") and node.args:
        node = node.args[0]
    return node


def _go_on_from(index: int, loop: ast.For, frame: FrameType, numbers: range) -> None:
    """Call this from the frame's trace function, as the loop is about to take its next number."""
    # From Python 3.12 a jump sets unbound variables to None, and warns of it.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        frame.f_lineno = loop.lineno  # type: ignore[misc]
    node = _innermost(loop.iter)
    if isinstance(node, ast.Call):
        _answer_once(frame, ast.unparse(node.func), lambda *args, **kwargs: numbers[index:])
    else:
        with local_variables(frame) as names:
            Scope(frame, names).value(node).iterable = numbers[index:]
    if any(isinstance(part, ast.Call) and source.name_of(part) == "enumerate" for part in ast.walk(loop.iter)):
        _answer_once(frame, "enumerate", lambda items, start=0: builtins.enumerate(items, start + index))


def _answer_once(frame: FrameType, name: str, answer: Any) -> None:
    names = frame.f_globals
    before = {name: names[name]} if name in names else {}

    def call(*args: Any, **kwargs: Any) -> Any:
        del names[name]
        names.update(before)
        return answer(*args, **kwargs)

    names[name] = call
