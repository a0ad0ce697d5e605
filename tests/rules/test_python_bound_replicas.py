from dpdoctor.launch.target import parse_target
from dpdoctor.workflows.plan import Options
from dpdoctor.workflows.profile import profile
from tests.rules.speed_support import run_source, speed_rules, with_cures
from tests.support import finding, line_of

RULE = "python-bound-replicas"

SCRIPT = """
    import sys

    width, rows = map(int, sys.argv[1:])
    tower = nn.Sequential(*(part for _ in range(40) for part in (nn.Linear(width, width), nn.Tanh())))
    deep = nn.DataParallel(tower).cuda()
    for _ in range(2):
        deep(torch.zeros(rows, width, device="cuda")).sum().backward()
"""


def test_fires_and_ddp_cures_it(tmp_path):
    path, run = run_source(tmp_path, SCRIPT, 32, 64)
    found = finding(run, RULE)
    assert (found.severity, found.basis, found.line) == ("warning", "estimated", line_of(path, "nn.DataParallel"))
    assert "80 tensors for each of 2 GPUs" in found.message and "80 ops each" in found.message

    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    target = parse_target([*launcher, str(with_cures(path, found)), "32", "32"])
    cured = profile(target, Options(backend="simulated", gpus=2, steps="all"), lambda text: None)
    assert (cured.script.ending, cured.steps) == ("finished", 2)
    assert all(device.peak_allocated_bytes for device in cured.devices)
    assert speed_rules(cured) == []


def test_silent_where_the_same_layers_keep_the_gpus_busy(tmp_path):
    _, run = run_source(tmp_path, SCRIPT, 512, 100_000)
    assert speed_rules(run) == []
