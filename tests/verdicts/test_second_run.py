"""The run with no limit on the GPUs cannot take the host's memory, or the first run's report."""

import pytest

from dpdoctor.analysis.problems import problem_of
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.settings import Options
from dpdoctor.errors import DpdoctorError
from dpdoctor.launch import host_memory
from dpdoctor.launch.target import parse_target
from dpdoctor.record.trace import OutOfMemory, ScriptError
from tests.reports import saved_runs
from tests.support import MIB, profile_file, write_script
from tests.verdicts.outputs import outputs

# No one of its children is over the cap.
GREEDY = """
    import subprocess, sys
    torch.empty(2**28, device="cuda")
    hold = "import time; held = b'x' * 400 * 2**20; time.sleep(60)"
    for child in [subprocess.Popen([sys.executable, "-I", "-c", hold]) for _ in range(4)]:
        child.wait()
"""


def test_the_cap_counts_the_whole_tree_of_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "available", lambda: 3000 * MIB)
    run = profile_file(write_script(tmp_path, GREEDY), gpus=1, gpu_memory=(100 * MIB,))
    assert problem_of(run).cause == "out-of-memory" and run.devices[0].needed_bytes is None
    texts = outputs(run)
    for name in ("terminal", "markdown", "html"):
        assert "It took more than 1,500 MiB of the host's memory" in texts[name], name
        assert "--gpu-memory set that limit" in texts[name] and "script failed" not in texts[name]


def interrupted():
    run = saved_runs.never_used_a_gpu()
    run.script.ending = "interrupted"
    return run


@pytest.mark.parametrize(
    ("second", "said"),
    [
        (DpdoctorError("Cannot make a scratch folder."), "Cannot make a scratch folder"),
        (MemoryError(), "dpdoctor itself failed: MemoryError"),
        (interrupted(), "It was interrupted"),
    ],
)
def test_the_first_report_survives(tmp_path, monkeypatch, second, said):
    def observe(runner, job):
        if isinstance(second, Exception):
            raise second
        return second

    run = saved_runs.predicted()
    run.script.ending = "failed"
    run.script.error = run.processes[0].error = ScriptError("OutOfMemoryError", "CUDA out of memory.")
    run.processes[0].out_of_memory = OutOfMemory(0, MIB, None)
    target = parse_target([str(write_script(tmp_path, ""))])
    runner = Runner.prepare(target, Options("simulated"), lambda text: None)
    monkeypatch.setattr(Runner, "observe", observe)
    report = outputs(runner.diagnose(run, runner.job(target, "discard")))["terminal"]
    assert "The script ran out of memory." in report and "GPU 0 peaks at 4,292 MiB" in report and said in report


def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path):
    for name, text in {"max": "1000", "current": "700", "stat": "anon 500\ninactive_file 200\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert host_memory.available(tmp_path) == 500
    (tmp_path / "memory.max").write_text("max\n")
    assert host_memory.available(tmp_path) > 100 * MIB
