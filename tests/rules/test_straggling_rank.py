"""Runs of tests/fakecards/scripts/straggler.py that were recorded on one H200 with NCCL, and changed copies of them."""

import pytest

from dpdoctor.record.files import load_run
from dpdoctor.record.work import Work
from tests.rules.speed_support import rediagnosed
from tests.support import DATA

RULE = "straggling-rank"
FETCH, MODEL, OPTIMIZER = 42, 44, 46


def found_in(name, change=lambda run: None):
    run = rediagnosed(load_run(DATA / "timed" / f"straggler_{name}.json.gz"), change)
    return next((found for found in run.findings if found.rule == RULE), None)


def delaying(phase, steps, shares_one_gpu=False):
    def change(run):
        for step in steps:
            spans = (span for span in run.processes[1].spans if (span.step, span.phase) == (step, phase))
            next(spans).seconds += 0.1
        run.phases[-1].seconds += 0.1
        for device in () if shares_one_gpu else run.devices:
            device.uuid = f"GPU-{device.index}"

    return change


@pytest.mark.parametrize(("name", "line", "where"), [("data", FETCH, "in data"), ("logging", OPTIMIZER, "own code")])
def test_a_rank_that_sleeps_for_100_ms(name, line, where):
    found = found_in(name)
    assert (found.severity, found.basis, found.line) == ("warning", "measured", line)
    assert found.saves_seconds == pytest.approx(0.1, rel=0.1)
    assert "for rank 1," in found.message and where in found.message


@pytest.mark.parametrize("name", ["none", "turns"])
def test_a_busy_machine_and_ranks_that_are_late_in_turn(name):
    assert found_in(name) is None


def test_a_slow_forward_pass_counts_only_on_a_gpu_of_its_own():
    found = found_in("none", delaying("forward", range(2, 7)))
    assert found.line == MODEL and "in forward" in found.message and "throttling" in found.fix
    assert found_in("none", delaying("forward", range(2, 7), shares_one_gpu=True)) is None


@pytest.mark.parametrize("steps", [[4], [3, 4, 5], [2, 3, 5, 6]])
def test_a_few_slow_steps_or_only_those_that_begin_with_an_idle_gpu(steps):
    assert found_in("none", delaying("data", steps)) is None


def test_a_rank_that_only_waits_longer_in_its_collectives():
    assert found_in("none", delaying("backward", range(2, 7))) is None


def test_estimated_times_name_no_rank():
    def estimated(run):
        for trace in run.processes:
            trace.spans[0].work = {0: Work()}

    assert found_in("data", estimated) is None
