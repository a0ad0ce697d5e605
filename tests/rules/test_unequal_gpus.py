import re

import pytest

from tests.rules.fixing import line_text, memory_rules, run_source, swap
from tests.support import CASES, MIB, finding, peaks, profile_file

RULE = "unequal-gpus"
GIB = 1024 * MIB

SOURCE = """
net = nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 1))
model = nn.DataParallel(net).cuda()
for step in range(2):
    model(torch.randn(32, 2048, 8)).mean().backward()
"""


def test_the_printed_shares_run_where_an_even_split_ran_out(tmp_path):
    limits = {"gpus": 2, "gpu_memory": (4 * GIB, 11 * GIB)}
    before = profile_file(CASES / "resnet.py", "--steps", 2, **limits)
    found = finding(before, RULE)
    assert before.script.error.type == "OutOfMemoryError"
    assert found.severity == "error"
    assert "DataParallel" in line_text(before, found)
    assert "device_ids=[1, 0]" in found.message

    cured = tmp_path / "resnet.py"
    cured.write_text(swap((CASES / "resnet.py").read_text(), "model =", found.fix))
    after = profile_file(cured, "--steps", 2, **limits)
    assert after.script.error is None
    assert memory_rules(after) == ["memory-imbalance"]
    assert "may be intended" in finding(after, "memory-imbalance").message
    for gpu, promised in re.findall(r"GPU (\d) at ([\d,]+) MiB", found.message):
        assert int(promised.replace(",", "")) == pytest.approx(peaks(after)[int(gpu)] / MIB, rel=0.1)


def test_ample_room_on_both_is_only_a_note(tmp_path):
    run = run_source(tmp_path, SOURCE, gpu_memory=(24 * GIB, 8 * GIB))
    assert finding(run, RULE).severity == "note"
    assert "device_ids=[0, 1]" in finding(run, RULE).message


def test_a_batch_too_large_for_equal_gpus_is_neither_their_fault_nor_the_models(tmp_path):
    run = run_source(tmp_path, SOURCE, gpu_memory=(400 * MIB, 410 * MIB))
    assert run.script.error.type == "OutOfMemoryError"
    assert memory_rules(run) == ["activations-dominate"]
