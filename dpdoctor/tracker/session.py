"""Keeps the tracker's state: which step and phase the script is in. The watchers report to it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch

from dpdoctor.backends.base import Backend, MemoryEvent, RoleTag, Stamp
from dpdoctor.backends.repeats import SkipsRepeats
from dpdoctor.backends.tensors import address_of, first_shapes, parts_of
from dpdoctor.compat import frames
from dpdoctor.record.basics import Site
from dpdoctor.record.exchange import Settings
from dpdoctor.record.light_steps import LightSteps
from dpdoctor.record.trace import Block, Call, Span
from dpdoctor.tracker.allocations import AllocationTracker, RoleSwitch
from dpdoctor.tracker.exit_handler import ExitHandler
from dpdoctor.tracker.kept_graphs import kept_graphs
from dpdoctor.tracker.light_steps import LightStepTimer
from dpdoctor.tracker.stages import StageLabeller
from dpdoctor.tracker.step_detector import OptimizerProgress, StepDetector, needs_another_step
from dpdoctor.tracker.timing import seconds_between, time_spans

P = ParamSpec("P")
R = TypeVar("R")

# They give the phases' times. Past the warm-up, and early enough for a default run to end on a step that has stacks.
TIMED_STEPS = (3, 4)
# A loop that never trains is drained this often, so that its events do not accumulate.
_MAX_SPANS_IN_A_WINDOW = 400
_MIN_SECONDS_BETWEEN_SAVES = 3.0
_SECONDS_BETWEEN_ANNOUNCEMENTS = 0.2


@dataclass(eq=False)
class Activity:
    phase: str
    site: Site | None = None
    call: int | None = None


class Session:
    def __init__(self, settings: Settings, backend: Backend, exit_handler: ExitHandler) -> None:
        self.settings, self.backend, self.exit_handler = settings, backend, exit_handler
        self.trace = exit_handler.trace
        self.step_detector = StepDetector()
        self.step = 0
        self.calls: list[Call] = []
        # The user's lines that have led to a hook.
        self.lines_run: set[Site] = set()
        # False in a child forked from a process that has started CUDA, such as a loader's worker.
        self.active = True
        self.driver_thread = threading.get_ident()
        # Watchers add to these: what to do before each drain, and how far the optimizers have got.
        self.before_drain: list[Callable[[], None]] = []
        # And what to do with an object that was made before the tracker was attached.
        self.adopters: dict[type, Callable[[Any], object]] = {}
        self.optimizers: Callable[[], Iterable[OptimizerProgress]] = list
        # What skips the middle of loops is told of each step, and of each phase as it is entered or, with None, left.
        self.on_step: list[Callable[[], None]] = []
        self.on_phase: list[Callable[[str | None], None]] = []
        self.wants_another_step: Callable[[], bool | None] = bool
        # The last step that may be light, as far as the training loop's length goes; and as all ranks have agreed.
        self.room_for_light_steps: Callable[[], float] = lambda: math.inf
        self.agree_on_last_step: Callable[[int], int] = int
        # In a light step the phases are followed, but nothing is recorded. See `light_steps.py`.
        self.light = False
        self._allocations = AllocationTracker()
        self._stages = StageLabeller(self.trace)
        self._out_of_memory_in: Span | None = None
        self._lock = threading.RLock()
        self._activities = [Activity("setup")]
        self._spans: list[tuple[Stamp, Span]] = []
        self._role_tags: list[RoleTag | RoleSwitch] = []
        self._switch = RoleSwitch(0)
        self._skipper = backend if isinstance(backend, SkipsRepeats) else None
        self._previous_step: object = None
        self._timer: LightStepTimer | None = None
        if self._skipper is not None:
            # Light steps take the place of steps that would not run. So they hide nothing that would be recorded.
            has_steps_to_spare = "training" in (settings.skips or ()) and settings.wait_for_optimizers
            if has_steps_to_spare and settings.experiment is None and settings.repetition is None:
                self.trace.light = LightSteps()
                self._timer = LightStepTimer(backend, self.trace.light)
            else:
                self.trace.light = LightSteps(obstacle="all-recorded")
        self._first_collectives: list[tuple[Span, Stamp, Stamp]] = []
        self._next_save = 0.0
        self._broken_step: int | None = None
        self._next_announcement = 0.0
        # The watchers enter and leave phases in the script's own calls.
        self._user_site = self.shielded(frames.user_site)
        self.note_lines = self.shielded(self._note_lines)
        self.mark = self.shielded(self._compare_mark)
        self._open_span = self.shielded(self._start_span)
        self._open_span()
        exit_handler.gather = self.shielded(self._gather)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    @property
    def current(self) -> Activity:
        return self._activities[-1]

    @property
    def span(self) -> Span:
        return self._spans[-1][1]

    @property
    def is_between_phases(self) -> bool:
        return len(self._activities) == 1

    @property
    def timed(self) -> bool:
        return self.light or self.step in TIMED_STEPS

    @property
    def last_light_step(self) -> int:
        """Return the last step that may be light, which is the same in all ranks. With 0, none is to come."""
        return (self._timer and self._timer.last) or 0

    def is_light(self) -> bool:
        """Return `light` to a patch that Dynamo may trace. Reading the attribute there would become a guard."""
        return not torch.compiler.is_compiling() and self.light

    def within(self, *phases: str) -> bool:
        return any(activity.phase in phases for activity in self._activities)

    def shielded(self, observe: Callable[P, R], in_light_steps: bool = True) -> Callable[P, R | None]:
        """Wrap an observer so that its errors are noted in the report and never reach the script."""

        @functools.wraps(observe)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> R | None:
            # If Dynamo traced an observer, it would break the script's graph.
            if torch.compiler.is_dynamo_compiling():
                return None
            if self.light and not in_light_steps:
                return None
            # Under torch.jit.trace, which TensorBoard's add_graph uses, a tensor's sizes are tensors.
            if not self.active or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
                return None
            try:
                return observe(*args, **kwargs)
            except Exception as error:
                self.exit_handler.note_failure(observe.__name__, error)
                return None

        return guarded

    def _note_lines(self) -> None:
        """Note the user's lines that led here. Inside a timed step's phases they are those of the steps before."""
        if self.is_between_phases or not self.timed:
            lines = frames.user_stack()
            if self.light and not self.lines_run.issuperset(lines):
                self._end_light_steps()
            self.lines_run.update(lines)

    # Phases

    def enter(self, phase: str, site: Site | None = None, call: int | None = None) -> Activity:
        activity = Activity(phase, site or self._user_site() or self.current.site, call)
        with self._lock:
            self._activities.append(activity)
            if not self.light:
                self._open_span()
        for listen in self.on_phase:
            listen(phase)
        return activity

    def leave(self, activity: Activity) -> None:
        with self._lock:
            # A forked child starts its phases anew.
            if activity in self._activities:
                self._activities.remove(activity)
            if self.light:
                return
            self._open_span()
        for listen in self.on_phase:
            listen(None)

    @contextlib.contextmanager
    def phase(self, phase: str, call: int | None = None) -> Iterator[Activity]:
        if self._timer is not None and self.is_between_phases:
            self.mark(phase)
        activity = self.enter(phase, call=call)
        try:
            yield activity
        except BaseException:
            if phase in ("backward", "optimizer"):
                self._broken_step = self.step
            raise
        finally:
            self.leave(activity)

    def afterwards(self, phase: str, call: int | None = None) -> None:
        """Name what the script does once every phase that is open now has ended."""
        self._activities[0] = Activity(phase, None, call)
        if len(self._activities) == 1 and not self.light:
            self._open_span()

    def moved(self, device: int, size: int) -> None:
        moved_bytes = self.span.moved_bytes
        moved_bytes[device] = moved_bytes.get(device, 0) + size

    def note_collective(self, index: int) -> None:
        start, span = self._spans[-1]
        if self._skipper is not None and not span.collectives and not self.light:
            self._first_collectives.append((span, start, self.backend.stamp()))
        span.collectives.append(index)

    def ran_out_of_memory(self) -> None:
        self.trace.observations.out_of_memory_raised = True
        self._out_of_memory_in = self.span

    def _start_span(self) -> None:
        now = self.current
        span = Span(now.phase, self.step, site=now.site, call=now.call, timed=self.timed)
        self._spans.append((self.backend.stamp(), span))

    # Memory

    def tag(self, tensors: Iterable[torch.Tensor | None], role: str, unit: int | None = None) -> None:
        """Record the role of these tensors' blocks. Only addresses are kept, never the tensors."""
        if self.light or not self.backend.started:
            return
        moment = self.backend.moment()
        for tensor in tensors:
            if tensor is None or torch.nn.parameter.is_lazy(tensor):
                continue
            if parts := parts_of(tensor):
                self.tag(parts, role, unit)
            elif tensor.is_cuda and (address := address_of(tensor)) is not None:
                self._role_tags.append(RoleTag(moment, tensor.get_device(), address, role, unit=unit))

    @contextlib.contextmanager
    def allocating(self, role: str, unit: int | None = None, site: Site | None = None) -> Iterator[None]:
        """Give this role to the blocks that are allocated inside the `with`. Unlike a phase, it reads no clocks."""
        outer = self._switch
        self._switch_to(RoleSwitch(0, role, unit, site))
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, switch: RoleSwitch) -> None:
        if self.active and not self.light:
            self._switch = switch._replace(moment=self.backend.moment())
            self._role_tags.append(self._switch)

    def tag_like(self, tensor: torch.Tensor, block: Block, batches: int) -> None:
        """Record that the tensor stands for what that many skipped batches would have kept, each like `block`."""
        like = dataclasses.replace(block, skipped_batches=batches)
        self._role_tags.append(RoleTag(self.backend.moment(), block.device, address_of(tensor) or 0, "", like))

    def live_blocks(self) -> dict[tuple[int, int], Block]:
        """Return the blocks that are alive now, by device and address."""
        self._drain_within_step()
        return self._allocations.alive()

    def end_first_steps(self) -> None:
        """Note the peaks so far. A run of the first steps alone can be compared with those."""
        if self._allocations.after_first_steps is None:
            self._open_span()
            self._allocations.after_first_steps, self._previous_step = self.span, None

    # Steps

    def check_step_boundary(self, looped_loader: object = None) -> None:
        """Note that the script is about to do something that a training step may begin with."""
        if len(self._activities) > 1:
            return
        point = frames.stack_signature()
        if self.step_detector.starts_new_step(point, looped_loader):
            self.trace.steps += 1
            if self.light and self._timer is not None and not self._timer.step_ended(self.step):
                self._end_light_steps()
            if not self.light and self._seen_enough():
                self.stop()
            self._begin_step()
        elif self.step == 0:
            self._begin_step()
        elif len(self._spans) > _MAX_SPANS_IN_A_WINDOW or len(self._role_tags) > 500_000:
            self._drain_within_step()
        self._compare_mark(point)

    def stop(self) -> NoReturn:
        self.exit_handler.stop(flush_files=not self.settings.write_guard)

    def _drain_within_step(self) -> None:
        self._drain(last=False)
        self._resume()
        self._previous_step = None

    def _seen_enough(self) -> bool:
        steps, wanted = self.trace.steps, self.settings.steps
        if wanted is None or steps < wanted:
            return False
        if not self.settings.wait_for_optimizers:
            return True
        return not (needs_another_step(steps, self.optimizers()) or self.wants_another_step())

    def _begin_step(self) -> None:
        self._count_step()
        if self._timer is not None:
            self._timer.begin_step()
        for listen in self.on_step:
            listen()

    def _count_step(self) -> None:
        self._activities[0] = Activity("other")
        if self._timer is not None and self.step in TIMED_STEPS:
            self._timer.timed_step_ended()
        if self.light or (self.timed and self.step + 1 in TIMED_STEPS):
            self.step += 1
            if not self.light:
                self._open_span()
            return
        started, usage = time.monotonic(), self._skipper and self._skipper.usage_since_resuming()
        repeats = self._repeats_the_previous_step(usage)
        goes_light = self._timer is not None and self._timer.may_follow(self.step, usage)
        if self.step <= TIMED_STEPS[-1] or started >= self._next_save:
            # In case the process dies without warning.
            self.exit_handler.save()
            self._next_save = started + max(_MIN_SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - started))
        else:
            if repeats and not goes_light:
                self._skip()
            else:
                self._drain(last=False)
            if started >= self._next_announcement:
                self.exit_handler.announce()
                self._next_announcement = started + _SECONDS_BETWEEN_ANNOUNCEMENTS
        if self._timer is not None and self.step == TIMED_STEPS[-1]:
            self.shielded(self._plan_light_steps)(self._timer)
        self.step += 1
        self._resume()
        if goes_light:
            self._begin_light_steps()

    def _repeats_the_previous_step(self, usage: object) -> bool:
        """Return whether this step repeats the last one. Its allocations would be recorded only to be dropped."""
        if self._skipper is None:
            return False
        step = [(span.phase, span.site) for _, span in self._spans], usage
        previous, self._previous_step = self._previous_step, step
        return step == previous and self._allocations.has_first_steps

    def _skip(self) -> None:
        assert self._skipper is not None
        with self._lock:
            self.calls, self._role_tags, self._first_collectives = [], [], []
            self._skipper.skip()

    # Light steps

    def note_batch(self, batch: object) -> None:
        """Note the shapes that a loader has given, or a model is given. Other shapes end the light steps."""
        if self._timer is not None and self._timer.needs_marks(self.step):
            self._compare_mark(tuple(first_shapes(batch)))

    def note_fetch(self) -> None:
        """Note that a fetch begins or ends. A light step times it, as a loader's workers run ahead in other steps."""
        if self.light and self._timer is not None:
            self._timer.note_fetch()

    def _compare_mark(self, mark: Hashable) -> None:
        if self._timer is not None and not self._timer.mark(mark) and self.light:
            self._end_light_steps()

    def _plan_light_steps(self, timer: LightStepTimer) -> None:
        seconds = sum(span.seconds for span in self.trace.spans if span.step == self.step)
        # Where memory grows, the peak would depend on how many steps there is time for.
        grows = {self.step - 2, self.step - 1} <= {block.step for block in self._allocations.alive().values()}
        accumulates = needs_another_step(self.step, self.optimizers())
        timer.plan(seconds, not (grows or accumulates), self.room_for_light_steps(), self.agree_on_last_step)

    def _begin_light_steps(self) -> None:
        assert self._timer is not None and self._skipper is not None
        self._skipper.pause(self._timer.stamps_needed)
        self.light = True
        self._timer.begin(self.step)

    def _end_light_steps(self) -> None:
        assert self._timer is not None and self._skipper is not None
        with self._lock:
            self.light, self._previous_step = False, None
            self._timer.end()
            self._skipper.end_pause()
            self._resume()

    # Saving

    def save_now(self) -> None:
        """Save the trace of a process that is about to wait on others, and may be ended while it does."""
        self.exit_handler.save()
        self._resume()

    def _resume(self) -> None:
        self.backend.resume(with_stacks=not self.timed)
        self._spans.clear()
        self._open_span()

    def _drain(self, last: bool) -> None:
        with self._lock:
            if self.light:
                self._end_light_steps()
            end = self.backend.stamp()
            for prepare in self.before_drain:
                prepare()
            spans, calls, role_tags = self._spans, self.calls, self._role_tags
            self._spans, self.calls, self._role_tags = [], [], []
            self._open_span()
            time_spans([span for _, span in spans], self.backend.read([*(stamp for stamp, _ in spans), end]))
            while self._first_collectives:
                span, *stamps = self._first_collectives.pop()
                span.seconds_before_collectives = min(span.seconds, seconds_between(*self.backend.read(stamps)))
            self._stages.label([span for _, span in spans], calls)
            if self._out_of_memory_in is not None and self._out_of_memory_in.stage:
                self.trace.observations.out_of_memory_stage = self._out_of_memory_in.stage
            events: list[MemoryEvent | RoleSwitch] = [*self.backend.drain(last), *role_tags]
            if self._skipper is not None:
                self._allocations.readdress(self._skipper.readdressing())
            self._allocations.record([(stamp.moment, span) for stamp, span in spans], calls, events)
            if self.step == TIMED_STEPS[-1] and self.trace.steps == self.step:
                graphs = self.shielded(kept_graphs)(self._allocations.alive(), self.step)
                self.trace.observations.kept_graphs = graphs or []

    def _gather(self, last: bool) -> None:
        if last and self.step_detector.trained and self._broken_step != self.step:
            self.trace.steps += 1
        self._drain(last)
        self.backend.describe(self.trace)
        self._allocations.describe(self.trace)
        self.active = not last

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if self.backend.started:
            self.active = False
        else:
            self.driver_thread = threading.get_ident()
            self._activities = [Activity("setup")]
            self.exit_handler.adopt_after_fork()
