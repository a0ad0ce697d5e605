"""What a report says of time, on changed copies of a measured record."""

from dpdoctor.reports import tables
from tests.reports import saved_runs


def test_a_long_phase_does_not_push_the_backward_pass_out_of_the_table():
    run = saved_runs.predicted()
    next(phase for phase in run.phases if phase.name == "apply").seconds = 100.0
    shares = {name: share for name, _, share, _ in tables.phases(run).rows}
    assert [shares[name] for name in ("scatter", "loss", "backward", "optimizer")] == ["<1%"] * 4
