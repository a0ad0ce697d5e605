"""Decides when a loop's middle is skipped, and when a default run has seen the whole job."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType

import torch

from dpdoctor.compat import frames
from dpdoctor.record.basics import Site
from dpdoctor.record.skipping import FIRST_STEPS, Skipped, SkippedLoop
from dpdoctor.strategies.registry import MODEL_PHASES
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.skipping import deadline, growth
from dpdoctor.tracker.skipping.intervals import Intervals, has_conditions
from dpdoctor.tracker.skipping.lines import LineTracer
from dpdoctor.tracker.stack import source
from dpdoctor.tracker.step_detector import needs_another_step

# The batches that a loop without training runs first. One whose GPU memory grows runs more.
_FIRST_BATCHES = 4
_FIRST_BATCHES_IF_GROWING = 32
# The largest and the last.
_LAST_BATCHES = 2
# Where training may not be skipped, an epoch of up to this many batches runs whole.
_MAX_BATCHES_RUN_WHOLE = 64
# A job may train in several stages, each in a loop of its own.
_MAX_TRAINING_LOOPS = 4
_MAX_RECORDED = 32
# What follows the first steps may take the larger of these.
_MIN_SECONDS = 60.0
_TIMES_THE_FIRST_STEPS = 10


@dataclass(eq=False)
class Epoch:
    """One run of a loop over batches. A round is a fetch that follows a forward pass."""

    length: int | None
    # How many forward passes and updates the process had made at the latest fetch.
    passes: int
    updates: int
    fetches: int = 0
    rounds: int = 0
    trains: bool = False
    samples: list[growth.Sample] = field(default_factory=list)
    # The round from which a loop without training is to be skipped.
    skip_from: int = _FIRST_BATCHES
    is_decided: bool = False
    # The run goes on until this epoch has ended.
    is_awaited: bool = False


class Job:
    """Lets the first steps run as written. Then each loop is skipped to its end, until training repeats itself.

    A rank must make as many steps as the others, so nothing that only it may have seen decides their number.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.skipped = session.trace.observations.skipped = Skipped()
        self.epochs: weakref.WeakSet[Epoch] = weakref.WeakSet()
        self.lines = LineTracer(has_conditions)
        # Told of each forward pass outside the timed steps, with the frames that led to it.
        self.on_pass: list[Callable[[list[FrameType]], None]] = []
        self.last_pass_had_gradients = False
        # The loops around the one that trains.
        self.outer_loops: set[source.Loop] = set()
        self._skips = session.settings.skips or ()
        self._intervals = Intervals(session, self.skipped, self.outer_loops, self._may_advance_counters)
        if "interval" in self._skips:
            self.lines.listeners.append(session.shielded(self._intervals.at_line))
        # When each training loop was first seen to train, in updates, by the lines that lead to it.
        self._training: dict[tuple[Site, ...], int] = {}
        self._latest: Callable[[], Epoch | None] = lambda: None
        self._passes = self._updates = self._intervals_seen = 0
        self._is_out_of_time = False
        self._started = time.monotonic()
        # How many steps ran as written, and how many the run makes in any case.
        self._first_steps: int | None = None
        self._goes_on_until = 0

    @property
    def steps(self) -> int:
        return self._session.trace.steps + self._session.step_detector.trained

    @property
    def is_rank(self) -> bool:
        return self._session.trace.rank is not None

    # What the session reports and asks

    def phase_changed(self, entered: str | None) -> None:
        session = self._session
        if threading.get_ident() != session.driver_thread:
            return
        self.lines.switch(session.is_between_phases and session.step > 0 and not session.timed)
        if entered in ("forward", *MODEL_PHASES) and not session.within("data", "backward"):
            if not session.timed:
                stack = source.loop_frames()
                for listen in self.on_pass:
                    listen(stack)
            self._passes += 1
            self.last_pass_had_gradients = torch.is_grad_enabled()
        elif entered in ("backward", "optimizer"):
            self._updates += 1
            if not session.timed and entered == "backward":
                loops = [loop for frame in source.loop_frames() for loop in reversed(source.loops_around(frame))]
                self.outer_loops.update(loops[1:])
        if self._is_out_of_time:
            self._time_ran_out()

    def step_began(self) -> None:
        if self._session.step == 1:
            self._started = time.monotonic()
        self._intervals.round += 1
        for frame in () if self._session.timed else source.loop_frames():
            if has_conditions(frame.f_code):
                self.lines.follow(frame)
        self.phase_changed(None)

    def wants_another_step(self) -> bool:
        steps = self._session.trace.steps
        has_advanced, self._intervals_seen = self._intervals.count > self._intervals_seen, self._intervals.count
        # What a branch leaves on the GPU is alive in the step after it.
        follows_a_branch = self._has_first_steps() and (steps == self._first_steps if self.is_rank else has_advanced)
        # So is the optimizer's state for a layer that has just been unfrozen.
        if self._has_first_steps() and any(found.grew_in_step >= steps for found in self._session.optimizers()):
            return True
        # Light steps are not worth a second epoch.
        if steps <= self._session.last_light_step and (not self._training or any(x.is_awaited for x in self.epochs)):
            return True
        return (follows_a_branch and not self._training) or steps < self._goes_on_until or self._waits_for_intervals()

    def room_for_light_steps(self) -> float:
        """Return the last step that would otherwise be skipped. One hooked step follows the light ones."""
        lengths = (epoch.length for epoch in self.epochs if epoch.trains and epoch.length is not None)
        return min(lengths, default=math.inf) - _LAST_BATCHES - 2

    def _time_ran_out(self) -> None:
        self._is_out_of_time = True
        if self._session.is_between_phases and self._session.trace.ending == "running":
            self._is_out_of_time = False
            self.skipped.out_of_time_at = frames.user_site()
            self.skipped.out_of_time_after = time.monotonic() - self._started
            self._session.stop()

    # What the loops report and ask

    def begin(self, length: int | None) -> Epoch:
        self.epochs.add(epoch := Epoch(length, self._passes, self._updates))
        return epoch

    def before_fetch(self, epoch: Epoch, has_to_wait: bool = False) -> float | None:
        """Return how many batches the loop takes in all, if now is the time to skip its middle."""
        self._latest, is_round = weakref.ref(epoch), self._passes > epoch.passes
        if self._updates > epoch.updates and not epoch.trains:
            epoch.trains = True
            is_first = self._training.setdefault(tuple(frames.user_stack()), self._updates) > epoch.updates
            epoch.is_awaited = is_first and len(self._training) <= _MAX_TRAINING_LOOPS
            self._stop_unless_awaiting()
        epoch.passes, epoch.updates, epoch.rounds = self._passes, self._updates, epoch.rounds + is_round
        self._intervals.round += is_round and not epoch.trains
        length = None
        if is_round and not epoch.is_decided and not (self._session.timed and epoch.trains):
            if len(epoch.samples) < 2:
                epoch.samples.append(growth.take_sample(self._session, epoch.fetches))
            elif self._is_due(epoch) and not has_to_wait:
                length = self._decide(epoch)
        if epoch.is_awaited:
            # A framework may fetch the batches of several steps at once.
            self._goes_on_until = self.steps + 1 + math.ceil((epoch.fetches + 1) / max(epoch.rounds, 1))
        return length

    def counts_as_growing(self, epoch: Epoch, now: growth.Sample) -> bool:
        """Return whether the loop gets the further batches of one whose GPU memory grows."""
        experiment = self._session.settings.experiment
        if experiment and experiment.conditions:
            # A proof's two versions must run the same batches, though only one may keep their results on the GPU.
            return experiment.conditions.reads_on_host
        return growth.grows_on_gpu(epoch.samples[0], epoch.samples[1], now)

    def note_skip(self, epoch: Epoch, loop: SkippedLoop, now: growth.Sample) -> BaseException | None:
        """Record the skip, and carry what the loop keeps. Return the error if that does not fit."""
        if len(self.skipped.loops) < _MAX_RECORDED:
            self.skipped.loops.append(loop)
        try:
            growth.Growth(self._session, (epoch.samples[0], epoch.samples[1], now), loop).carry()
        except torch.cuda.OutOfMemoryError as error:
            return error
        return None

    def _stop_unless_awaiting(self) -> None:
        if not any(epoch.is_awaited for epoch in self.epochs):
            self._goes_on_until = 0

    def _decide(self, epoch: Epoch) -> float | None:
        epoch.is_decided = True
        stack = source.loop_frames()
        length = min(math.inf if epoch.length is None else epoch.length, source.batches_taken(stack))
        if length - epoch.fetches <= _LAST_BATCHES:
            return None
        if ("training" if epoch.trains else "validation") in self._skips and source.takes_an_early_end(stack):
            return length
        if epoch.trains:
            epoch.is_awaited &= length <= _MAX_BATCHES_RUN_WHOLE
            self._stop_unless_awaiting()
        return None

    def _is_due(self, epoch: Epoch) -> bool:
        if epoch.trains:
            is_past_light_steps = self.steps > self._session.last_light_step
            return self._has_first_steps() and is_past_light_steps and not self._waits_for_intervals()
        if epoch.rounds == _FIRST_BATCHES:
            # Losses may be added up over several batches before the first backward pass.
            may_train = self.last_pass_had_gradients and not self._updates
            now = growth.take_sample(self._session, epoch.fetches)
            if may_train or self.is_rank or self.counts_as_growing(epoch, now):
                epoch.skip_from = _FIRST_BATCHES_IF_GROWING
        return epoch.rounds >= epoch.skip_from

    def _has_first_steps(self) -> bool:
        session, steps = self._session, self.steps
        if self._first_steps is None and steps >= FIRST_STEPS and not needs_another_step(steps, session.optimizers()):
            self._first_steps = steps
            session.end_first_steps()
            if session.settings.wait_for_optimizers:
                seconds = max(_MIN_SECONDS, _TIMES_THE_FIRST_STEPS * (time.monotonic() - self._started))
                self._started = time.monotonic()
                deadline.call_after(seconds, session.shielded(self._time_ran_out))
        return self._first_steps is not None

    def _may_advance_counters(self) -> bool:
        session, epoch = self._session, self._latest()
        if epoch is not None and not epoch.trains and epoch.rounds:
            # Only to see whether a loop that grows is emptied now and then.
            return epoch.rounds == _FIRST_BATCHES_IF_GROWING - 1
        return session.step >= FIRST_STEPS and not needs_another_step(session.step, session.optimizers())

    def _waits_for_intervals(self) -> bool:
        """Return whether to wait for a branch that, under accumulation, is reached only when the optimizer steps."""
        if not self._has_first_steps() or "interval" not in self._skips:
            return False
        updates = max((optimizer.steps for optimizer in self._session.optimizers()), default=self.steps)
        accumulates = 2 * updates <= self.steps + 1
        return accumulates and updates < 3 and (self._intervals.are_pending or self.is_rank)
