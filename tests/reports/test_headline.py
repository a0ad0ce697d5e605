from dataclasses import replace

import pytest

from dpdoctor.record.run import Outlook
from dpdoctor.reports.wording import peak_moment, time_basis, verdict
from tests.reports import saved_runs
from tests.support import MIB

SLOW = {"rule": "too-small-to-split", "kind": "speed", "saves_bytes": None}
PORT = {"rule": "optimizer-state-on-gpu0", "ports_to": "DDP", "saves_bytes": 100 * MIB}


def balanced_run(*findings, one_gpu_factor=None, speed_up=(0.1, 0.4)):
    """Each finding is given as its differences from a memory warning."""
    run = saved_runs.measured()
    run.devices = [replace(run.devices[0], index=index) for index in range(4)]
    run.imbalance, run.speed_up = 1.0, list(speed_up)
    run.one_gpu_seconds = one_gpu_factor and run.step_seconds / one_gpu_factor
    run.findings = [replace(run.findings[0], **changes) for changes in findings]
    run.outlook = Outlook(run.highest_peak - 300 * MIB, 1.0)
    return run


@pytest.mark.parametrize(
    ("findings", "factor", "speed_up", "opening"),
    [
        ([SLOW], 5.0, (0.1, 0.4), "One GPU would be about 5.0× as fast, by the estimate. GPU 0 peaks at 4,292 MiB."),
        ([SLOW], 1.05, (0.8, 1.1), "One GPU would be about as fast"),
        ([], 3.0, (0.2, 1.3), "One GPU may be faster: the estimated speed-up over it is 0.2 to 1.3×."),
        ([], 0.5, (1.2, 3.0), "GPU 0 peaks at 4,292 MiB; the GPUs are balanced."),
        ([SLOW], None, (0.1, 0.4), "GPU 0 peaks"),
        ([{}], 5.0, (0.1, 0.4), "GPU 0 peaks"),
        ([SLOW, {"severity": "error"}], 5.0, (0.1, 0.4), "GPU 0 peaks"),
    ],
    ids=["slower", "no faster", "unsure", "faster", "would not fit", "a memory warning", "an error"],
)
def test_it_opens_with_one_gpu_where_that_is_the_news(findings, factor, speed_up, opening):
    headline = verdict(balanced_run(*findings, one_gpu_factor=factor, speed_up=speed_up))
    assert headline.startswith(opening)
    assert ("balanced" in headline) == headline.startswith("GPU 0")


@pytest.mark.parametrize(
    ("factor", "speed_up", "opening"),
    [
        (10.0, (0.1, 0.2), "One GPU would be about 10.0× as fast, by the estimate. {fix}"),
        (1.3, (0.7, 0.8), "{fix} One GPU would be about 1.3× as fast, by the estimate."),
        (1.0, (0.9, 1.1), "{fix}"),
        (None, (1.5, 1.9), "{fix}"),
    ],
)
def test_it_names_the_largest_saving_of_time_and_counts_the_notes(factor, speed_up, opening):
    run = balanced_run(SLOW, {**SLOW, "rule": "x"}, {}, {"severity": "note"}, one_gpu_factor=factor, speed_up=speed_up)
    run.findings[0].saves_seconds = factor and run.step_seconds - run.one_gpu_seconds
    run.findings[1].saves_seconds = 0.72 * run.step_seconds
    opening = opening.format(fix="Fixing x would save about 72% of a step.")
    assert verdict(run) == f"{opening} GPU 0 peaks at 4,292 MiB. 4 findings below."
    run.devices[0].limit_bytes = 5000 * MIB
    assert verdict(run) == f"{opening} GPU 0 peaks at 4,292 MiB. One change frees 3,250 MiB."


def test_one_gpu_has_no_link():
    run = saved_runs.predicted()
    assert time_basis(run).startswith("ESTIMATED, over ")
    assert time_basis(replace(run, devices=run.devices[:1])) == "ESTIMATED"


@pytest.mark.parametrize(("phase", "words"), [("apply", ", in the apply phase of step 3"), ("other", ", in step 3")])
def test_a_peak_is_placed_in_plain_words(phase, words):
    assert peak_moment(replace(saved_runs.measured().devices[0], peak_phase=phase, peak_step=3)) == words


def test_a_silenced_speed_rule_stays_out_of_it():
    run = balanced_run(SLOW, one_gpu_factor=5.0)
    run.findings, run.silenced = [], run.findings
    assert "One GPU" not in verdict(run)


@pytest.mark.parametrize(
    ("findings", "ending"),
    [
        ([PORT], "A port to DDP frees 100 MiB."),
        ([PORT, PORT], "A port to DDP frees 300 MiB."),
        ([{}, PORT], "A port to DDP and 1 other change free 300 MiB."),
        ([{}, {}], "2 changes free 300 MiB."),
    ],
)
def test_a_port_is_not_called_one_change(findings, ending):
    assert verdict(balanced_run(*findings)).endswith(ending)
