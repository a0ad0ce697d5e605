import re

import pytest

from dpdoctor.reports.wording import verdict
from tests.rules.speed_support import (
    as_if_measured,
    change_times,
    rediagnosed,
    run_well,
    speed_rules,
    write_and_run,
)
from tests.support import CASES, finding, line_of

RULE = "too-small-to-split"

SCRIPT = """
    import sys

    layers = nn.Sequential(nn.Linear(16, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 4))
    nets = {"policy": nn.DataParallel(layers, [0, 1]).cuda()}
    for _ in range(3):
        nets["policy"](torch.randn(int(sys.argv[1]), 16)).sum().backward()
"""


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return write_and_run(tmp_path_factory.mktemp("small"), SCRIPT, 64)


def test_fires_alone_on_the_wrappers_line(faulty):
    path, run = faulty
    found = finding(run, RULE)
    assert (found.severity, found.basis, found.line) == ("warning", "estimated", line_of(path, "nn.DataParallel"))
    assert "batch of 64" in found.message
    assert speed_rules(run) == [RULE]
    low, high = run.speed_up
    assert 0 < low < high < 1
    assert verdict(run).startswith(f"One GPU would be about {run.step_seconds / run.one_gpu_seconds:.1f}× as fast")
    assert run.step_seconds - run.one_gpu_seconds == pytest.approx(found.saves_seconds)


def test_one_gpu_fixes_it_and_no_rule_asks_for_more(faulty, tmp_path):
    argument = re.search(r"device_ids=\[\d\]", finding(faulty[1], RULE).fix)[0]
    _, cured = write_and_run(tmp_path, SCRIPT.replace("[0, 1]", argument), 64)
    assert [found.rule for found in cured.findings if found.severity != "note"] == []
    assert cured.speed_up is None


def test_the_batch_that_it_names_fixes_it(faulty):
    path, run = faulty
    batch = re.search(r"pay at a batch of about ([\d,]+)\.", finding(run, RULE).message)[1].replace(",", "")
    larger = run_well(path, batch)
    assert speed_rules(larger) == []
    assert 1 < larger.speed_up[1] <= 2


def test_silent_if_the_batch_might_not_fit_on_one_gpu(faulty):
    def change(run):
        run.devices[0].limit_bytes = run.devices[0].peak_allocated_bytes + 1024

    assert finding(rediagnosed(faulty[1], change), RULE) is None


def long_apply(run):
    as_if_measured(run)
    change_times(run, "apply", lambda span: setattr(span, "seconds", 0.5))


def test_a_measured_step_gives_the_same_answer_as_its_ops(faulty):
    run = rediagnosed(faulty[1], as_if_measured)
    assert speed_rules(run) == [RULE] and "shared GPU" not in finding(run, RULE).message
    assert run.one_gpu_seconds == pytest.approx(faulty[1].one_gpu_seconds, rel=0.25)


def test_silent_if_the_gpus_did_work_that_was_not_counted(faulty):
    run = rediagnosed(faulty[1], long_apply)
    assert finding(run, RULE) is None
    assert run.speed_up == pytest.approx([0.5, 2], rel=0.01) and run.one_gpu_seconds is None


def test_times_from_one_shared_card_are_no_evidence_and_the_finding_says_so(faulty):
    def change(run):
        long_apply(run)
        run.devices[1].uuid = run.devices[0].uuid

    message = finding(rediagnosed(faulty[1], change), RULE).message
    assert "A step takes 50" in message and "not multi-GPU times" in message


def test_time_spent_making_batches_is_in_every_step_and_in_the_speed_up(faulty):
    run = rediagnosed(faulty[1], lambda run: change_times(run, "other", lambda span: setattr(span, "seconds", 1.0)))
    assert finding(run, RULE).saves_seconds == pytest.approx(finding(faulty[1], RULE).saves_seconds, rel=0.2)
    low, high = run.speed_up
    assert run.one_gpu_seconds > 0.99 and 0.9 < low < run.one_gpu_seconds / run.step_seconds < high < 1


def test_says_that_a_gru_is_held_back_by_its_time_steps():
    run = run_well(CASES / "speech_gru.py", "--steps", 2)
    assert "GRU `rnn` runs 2,000 cells" in finding(run, RULE).message
    assert speed_rules(run) == [RULE]
