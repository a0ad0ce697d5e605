"""Which steps are light, what they measure, and what the allocator's history makes of them."""

import itertools
import math
import types

import pytest

from dpdoctor.backends.base import Allocation, Reading, Release, Stamp
from dpdoctor.backends.cuda.history import History
from dpdoctor.record.light_steps import LightStep, LightSteps
from dpdoctor.tracker.light_steps import LightStepTimer

STEP = ["fetch", "data", (16, 3), "backward"]


def planned(timed=(STEP, STEP), seconds=0.01, is_steady=True, room=math.inf, agree=int):
    """Return a timer after the timed steps, and its record. The host's clock gains 1 at each stamp, the GPU's 2."""
    ticks, record = itertools.count(), LightSteps()
    backend = types.SimpleNamespace(
        stamp=lambda: Stamp(0, next(ticks)), read=lambda stamps: [Reading(x.clocks, {0: 2 * x.clocks}) for x in stamps]
    )
    timer = LightStepTimer(backend, record)
    for marks in timed:
        run(timer, marks)
        timer.timed_step_ended()
    timer.plan(seconds, is_steady, room, agree)
    return timer, record


def run(timer, marks):
    timer.begin_step()
    return [timer.mark(mark) for mark in marks]


@pytest.mark.parametrize(
    ("given", "last", "obstacle"),
    [
        ({}, 38, "few"),
        ({"seconds": 0.25}, 18, "few"),
        ({"seconds": 1.5}, 10, "few"),
        ({"seconds": 2.5}, 0, "slow"),
        ({"room": 10}, 10, "few"),
        ({"room": 9}, 0, "few"),
        ({"is_steady": False}, 0, "unlike"),
        ({"timed": (STEP, [*STEP, "optimizer"])}, 0, "unlike"),
        # Another rank has decided, and this one must make as many steps.
        ({"agree": lambda own: 0}, 0, "unlike"),
        ({"seconds": 2.5, "agree": lambda own: 10}, 10, "slow"),
    ],
)
def test_the_plan(given, last, obstacle):
    timer, record = planned(**given)
    assert (timer.last, record.obstacle) == (last, obstacle)


def test_two_steps_must_repeat_the_timed_ones_and_each_other():
    timer, _ = planned()
    steps = [(STEP, "a"), (STEP, "b"), ([*STEP, "validation"], "b"), (STEP, "b"), (STEP, "b")]
    follows = []
    for step, (marks, usage) in enumerate(steps, 5):
        run(timer, marks)
        follows.append(timer.may_follow(step, usage))
    assert follows == [False, False, False, False, True]


def test_only_whole_steps_are_timed_and_by_the_slower_clock():
    timer, record = planned()
    timer.begin(7)
    timer.note_fetch()
    timer.note_fetch()
    assert all(run(timer, STEP)) and timer.step_ended(7)
    assert run(timer, ["fetch", "data", (64, 3)]) == [True, True, False]
    assert not timer.step_ended(8)
    timer.end()
    assert record.steps == [LightStep(7, 6, 2)]


def test_a_block_that_a_pause_freed_is_released_though_another_has_its_address():
    history = History(0)
    history.read([{"action": "alloc", "addr": 512 * place, "size": 500 - place} for place in (0, 1)], False)
    # The first block is gone, a new one lies in its place, and the second's successor has moved on.
    states = [("active_allocated", 100), ("inactive", 0), ("active_allocated", 499)]
    blocks = [{"state": state, "size": 512, "requested_size": size} for state, size in states]
    segments = [{"address": 0, "total_size": 1536, "blocks": blocks}]
    moves = history.catch_up([], segments)
    assert moves[512] == 1024
    assert [(type(x), x.address) for x in history.reconcile(segments)] == [(Release, moves[0]), (Allocation, 0)]
    assert history.peak == 1024
