"""What a report says of time, on changed copies of a measured record."""

from dataclasses import replace

import pytest

from dpdoctor.record.results import Arm, Comparison
from dpdoctor.reports import profile, tables
from dpdoctor.reports.formats import text_of
from tests.reports import saved_runs


def test_a_long_phase_does_not_push_the_backward_pass_out_of_the_table():
    run = saved_runs.predicted()
    next(phase for phase in run.phases if phase.name == "apply").seconds = 100.0
    shares = {name: share for name, _, share, _ in tables.phases(run).rows}
    assert [shares[name] for name in ("scatter", "loss", "backward", "optimizer")] == ["<1%"] * 4


@pytest.mark.parametrize(("savings", "times_said"), [(1, 0), (3, 1)])
def test_it_says_once_that_savings_do_not_add_up(savings, times_said):
    run = saved_runs.predicted()
    run.findings = [replace(run.findings[0], kind="speed", saves_seconds=0.01)] * savings
    assert str(profile.for_terminal(run)[-2]).count("do not add them up") == times_said


def test_a_comparison_gives_each_estimate_one_figure_and_a_range():
    run = saved_runs.predicted()
    arms = {
        "single": Arm(32, step_seconds=0.03, speed_up=[1.0, 1.0], step_range_seconds=[0.025, 0.036]),
        "dp": Arm(32, step_seconds=0.02, speed_up=[1.2, 1.9], step_range_seconds=[0.016, 0.025]),
    }
    text = text_of(Comparison(1, dict.fromkeys(arms, run), arms, verdict="Keep DataParallel."), "html")
    assert "16.0 to 25.0 ms" in text and "1.5× (1.2-1.9)" in text and ">1.0×<" in text
