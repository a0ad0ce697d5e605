import pytest

from tests.rules.fixing import swap
from tests.rules.speed_support import speed_rules, write_and_run
from tests.support import MIB, finding, line_of

RULE = "frozen-weights-replicated"

SCRIPT = """
    import sys

    width, rows = map(int, sys.argv[1:])
    base = nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).requires_grad_(False)
    model = nn.DataParallel(nn.Sequential(base, nn.Linear(width, 10))).cuda()
    # set-up
    assert len(model.state_dict()) == 10
    for _ in range(3):
        model.zero_grad()
        model(torch.zeros(rows, width, device="cuda")).sum().backward()
    assert model.module[1].weight.grad is not None
"""


def test_fires_and_buffers_fix_it(tmp_path):
    path, run = write_and_run(tmp_path, SCRIPT, 2048, 64)
    found = finding(run, RULE)
    assert (found.severity, found.line) == ("warning", line_of(path, "nn.DataParallel"))
    assert "64 MiB of weights are frozen, in 4 layers" in found.message
    assert speed_rules(run) == [RULE]

    _, cured = write_and_run(tmp_path, swap(SCRIPT, "# set-up", found.fix), 2048, 64)
    assert finding(cured, RULE) is None
    assert found.saves_bytes == pytest.approx(run.highest_peak - cured.highest_peak, rel=0.1)
    assert found.saves_bytes > 64 * MIB
    # The buffers' arithmetic still counts.
    assert sum(x.flops for x in cured.processes[0].wrappers[0].layers) == 2 * 64 * 2048 * (4 * 2048 + 10)


def test_silent_where_the_batch_dwarfs_the_frozen_weights(tmp_path):
    _, run = write_and_run(tmp_path, SCRIPT, 1024, 200_000)
    assert finding(run, RULE) is None
