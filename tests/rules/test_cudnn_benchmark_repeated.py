import pytest

from tests.rules.speed_support import as_if_measured, change_times, rediagnosed, run_well, write_and_run
from tests.support import finding, line_of

RULE = "cudnn-benchmark-repeated"
SWITCH = "torch.backends.cudnn.benchmark = True"

SCRIPT = f"""
    {SWITCH}
    same = [nn.Conv2d(8, 8, 3, padding=1) for _ in range(3)]
    net = nn.DataParallel(nn.Sequential(nn.Conv2d(3, 8, 3), *same)).cuda()
    for _ in range(2):
        net(torch.randn(8, 3, 16, 16)).sum().backward()
"""

NEAR_MISSES = f"""
    {SWITCH}
    outside = nn.Conv2d(3, 8, 3).cuda()
    alone = nn.DataParallel(nn.Conv2d(8, 8, 3), device_ids=[0])
    split = nn.DataParallel(nn.Linear(12, 4)).cuda()
    for _ in range(2):
        split(alone(outside(torch.randn(8, 3, 16, 16).cuda()))).sum().backward()
"""


def test_counts_shapes_not_layers_and_turning_it_off_fixes_it(tmp_path):
    path, run = write_and_run(tmp_path, SCRIPT)
    found = finding(run, RULE)
    assert (found.severity, found.basis, found.line) == ("warning", "estimated", line_of(path, "nn.DataParallel"))
    assert "tunes 2 shapes" in found.message

    def on_one_shared_card(run):
        as_if_measured(run)
        run.devices[1].uuid = run.devices[0].uuid
        change_times(run, "apply", lambda span: setattr(span, "seconds", 4.0))

    # However long the tuning took, the rest of the step stays as it was.
    measured = rediagnosed(run, on_one_shared_card)
    left = measured.step_seconds - finding(measured, RULE).saves_seconds
    assert left == pytest.approx(run.step_seconds - found.saves_seconds, rel=0.2)

    path.write_text(path.read_text().replace(SWITCH, found.fix))
    assert finding(run_well(path), RULE) is None


def test_silent_where_no_new_thread_runs_a_convolution(tmp_path):
    _, run = write_and_run(tmp_path, NEAR_MISSES)
    assert finding(run, RULE) is None
