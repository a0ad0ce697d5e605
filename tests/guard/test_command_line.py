"""What a user sees of each tier."""

import os
import re
import shutil
from pathlib import Path

import pytest

from dpdoctor.record.files import load_run
from dpdoctor.record.writes import DivertedWrite
from dpdoctor.reports.guard import guard_lines
from tests.guard.conftest import needs_root
from tests.support import DATA, SPLITGPU, dpdoctor, write_script

AS_THEY_WERE = "your files are as they were"
TRAINING = """
    model = nn.DataParallel(nn.Linear(8, 8)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
"""
SIMULATED = ("--backend", "simulated", "--gpus", "2")


def on(*machines):
    return pytest.mark.parametrize("sandbox", machines, indirect=True)


@on("overlay", "landlock", "python")
def test_the_report_claims_what_the_tier_enforced(sandbox):
    source = """
    import os, shutil
    print("the script starts", file=os.sys.stderr)
    shutil.copytree("runs", "previous")
    os.system("rm -rf runs")
    """
    script = write_script(sandbox.base, source + TRAINING)
    code, said = sandbox.dpdoctor("profile", *SIMULATED, script)
    before, _, report = said.partition("the script starts")
    assert code == 0, said
    assert (AS_THEY_WERE in report) == (sandbox.tier != "python")
    assert ("the write guard is not enforced" in before) == (sandbox.tier == "python")
    assert ("has Landlock refuse others" in before) == (sandbox.tier == "landlock")
    assert ("what Landlock cannot guard" in report) == (sandbox.tier == "landlock")
    assert bool(re.search("The write guard refused.*: rm -rf runs", report)) == (sandbox.tier != "overlay")


REFUSED = {
    "train.py": "import os; open('log.txt', 'a').write('two'); os.system('rm -rf runs'); os.makedirs('runs')",
    "copy.py": "import shutil, subprocess, sys\nsubprocess.check_call([sys.executable, shutil.copy(__file__, 'runs')])",
    "run.sh": "mkdir runs/new",
}


@pytest.mark.parametrize(
    ("sandbox", "name"), [("python", "train.py"), *(("landlock", name) for name in REFUSED)], indirect=["sandbox"]
)
def test_a_refusal_is_not_blamed_on_the_script(sandbox, name):
    (script := sandbox.base / name).write_text(REFUSED[name])
    code, said = sandbox.dpdoctor("profile", *SIMULATED, *["--", "sh"] * name.endswith(".sh"), script)
    assert code != 0 and "the write guard may be the cause" in said and "--allow-writes" in said
    assert "The script failed" not in said


@on("landlock")
def test_a_missing_file_is_still_the_scripts_own_error(sandbox):
    script = sandbox.base / "train.py"
    script.write_text("open('data.csv', 'w'); open('missing/data.csv')")
    _, said = sandbox.dpdoctor("profile", *SIMULATED, script)
    assert "The script failed" in said and "may be the cause" not in said


@needs_root
@on("overlay")
def test_a_write_that_the_view_cannot_take_is_diverted_in_a_second_run(sandbox):
    # Overlayfs cannot lie on a file that is mounted by itself, as a container's often are.
    sandbox.mounts = [sandbox.project / "log.txt"]
    source = """
    open("log.txt", "a").write("two")
    assert open("log.txt").read() == "one\\ntwo"
    """
    code, said = sandbox.dpdoctor("profile", *SIMULATED, write_script(sandbox.base, source + TRAINING))
    assert code == 0 and "running again" in said and AS_THEY_WERE in said, said


def test_a_tier_that_does_not_exist_is_an_error(tmp_path):
    done = dpdoctor("profile", write_script(tmp_path, TRAINING), env={"DPDOCTOR_GUARD": "docker"})
    assert done.returncode == 2 and "DPDOCTOR_GUARD=docker is not a tier" in done.stderr


def test_a_run_file_that_names_no_tier_claims_nothing():
    run = load_run(DATA / "runs/format1_simulated_run.json.gz")
    run.diverted_writes = [DivertedWrite("/project/best.pt", "write", True)]
    assert run.setup.guard is None and "was not enforced" in next(guard_lines(run))[0]


@pytest.mark.simulator
@on("overlay", "landlock")
def test_a_trainer_that_evaluates_and_saves_runs_to_its_end(sandbox, backend):
    pytest.importorskip("transformers")
    shutil.copy(Path(__file__).parent / "scripts/trainer.py", sandbox.project)
    for folder in ("checkpoint-1", "final"):
        (sandbox.project / "runs" / folder).mkdir()
        (sandbox.project / "runs" / folder / "tokenizer.json").write_text("earlier")
    os.utime(sandbox.project / "runs/checkpoint-1", (0, 0))
    if backend == "cuda":
        # nvcc cannot build in a folder with a comma in its name.
        sandbox.before = ["env", "-u", "TMPDIR", SPLITGPU, "2", "env", f"TMPDIR={sandbox.temp}"]
    options = SIMULATED if backend == "simulated" else ("--backend", "cuda")
    code, said = sandbox.dpdoctor("profile", *options, "--steps", "all", "trainer.py")
    assert code == 0 and "ended: 6 [3, 5] False" in said and AS_THEY_WERE in said, said
