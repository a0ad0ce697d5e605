"""The diffs that `profile` prints, and when it must not run the script again to write them."""

import html
import os
import pty
import shutil
import subprocess
import sys

import pytest

from dpdoctor.commands.profile import profile_with_patches
from dpdoctor.commands.settings import Options
from dpdoctor.launch.process import is_fed_by_a_pipe
from dpdoctor.launch.target import parse_target
from dpdoctor.record.files import load_run
from dpdoctor.reports.markdown import markdown
from tests.support import CASES, MIB, SPLITGPU, dpdoctor, environment, finding, line_of, write_script

TEMPTING = CASES / "tempting"
LOSS = "loss-on-output-device"
LATE_EVALUATION = """
    net = nn.DataParallel(nn.Sequential(nn.Linear(64, 8192), nn.ReLU(), nn.Linear(8192, 4)).cuda())
    for step in range(4):
        net(torch.randn(8, 64)).sum().backward()
        if step == 1:
            total = 0
            for batch in range(6):
                score = net(torch.randn(4096, 64))
                total += score.sum()
            if len(score) < 0:
                explain(score)
"""
READS = """
import sys
from dpdoctor.record.proof import Answers
from dpdoctor.tracker import stdin

stdin.watch(answers := Answers())
print(repr(eval(sys.argv[1])), answers.read_stdin)
"""


def profiled(script, **options):
    """Return the run, and the progress lines that tell of a further one."""
    said = []
    run = profile_with_patches(parse_target([str(script)]), Options("simulated", 4, **options), said.append)
    return run, [line for line in said if "again" in line]


def test_every_format_has_the_codemods_diff_and_the_mask_stays_a_mask(tmp_path):
    script = tmp_path / "cast_in_loss.py"
    shutil.copy(TEMPTING / script.name, script)
    files = ["--json", "run.json", "--markdown", "run.md", "--html", "run.html"]
    done = dpdoctor("profile", "--backend", "simulated", *files, script.name, cwd=tmp_path, stdin=subprocess.PIPE)
    assert done.returncode == 0 and "running 1 step again" in done.stderr, done.stderr
    run = load_run(tmp_path / "run.json")
    patch = finding(run, LOSS).patch
    assert (patch.status, run.steps) == ("unproved", 3)
    assert all(found.patch is None for found in run.findings if found.rule != LOSS)
    for text in (done.stdout, (tmp_path / "run.md").read_text(), html.unescape((tmp_path / "run.html").read_text())):
        assert "not yet proved. `dpdoctor fix` proves it" in text
        assert "+++ b/cast_in_loss.py" in text and "@@ -" in text and "-    logits = model(tokens)" in text

    assert script.read_bytes() == (TEMPTING / script.name).read_bytes()
    subprocess.run(["git", "apply"], input=patch.diff, text=True, cwd=tmp_path, check=True)
    assert "tokens, keep.cuda().to(torch.bool), targets.cuda()" in script.read_text()
    assert "def forward(self, tokens, keep, targets):" in script.read_text()


@pytest.mark.gpu
def test_real_gpus_give_the_same_diff_as_simulated_ones(tmp_path):
    script, saved = TEMPTING / "cast_in_loss.py", tmp_path / "run.json"
    done = dpdoctor("profile", "--backend", "cuda", "--json", saved, script, before=[SPLITGPU, 4])
    assert done.returncode == 0, done.stderr
    patch = finding(load_run(saved), LOSS).patch
    assert patch.status == "unproved" and patch == finding(profiled(script)[0], LOSS).patch


def test_a_fix_that_would_stop_training_is_withheld_even_where_the_script_runs_only_once():
    script = TEMPTING / "shared_line.py"
    run, again = profiled(script, steps=2, allow_writes=True)
    found = finding(run, "validation-with-gradients")
    assert (found.patch.status, found.patch.diff, found.fix, again) == ("refused", None, "", [])
    assert found.patch.reason.endswith(f"shared_line.py:{line_of(script, '    loss.backward()')}.")
    assert "No safe patch." in markdown(run) and "no_grad" not in markdown(run)


def test_a_doubtful_patch_is_marked_and_is_written_from_the_whole_step_when_memory_runs_out(tmp_path):
    run, again = profiled(write_script(tmp_path, LATE_EVALUATION), gpu_memory=(150 * MIB,))
    assert run.ran_out_of_memory and len(again) == 2 and again[1].startswith("running 2 steps again")
    patch = finding(run, "validation-with-gradients").patch
    assert patch.status == "unsafe" and "with torch.no_grad():" in patch.diff
    assert "(`explain(score)`) did not run in the first 2 steps" in patch.reason
    assert "The patch may be unsafe." in markdown(run) and "not yet proved" not in markdown(run)


def test_with_allow_writes_the_script_runs_once_and_the_general_fix_stands():
    run, again = profiled(TEMPTING / "cast_in_loss.py", steps=1, allow_writes=True)
    found = finding(run, LOSS)
    assert (found.patch.status, again) == ("skipped", []) and "--allow-writes" in found.patch.reason
    assert found.fix in markdown(run) and "Fix by hand:" in markdown(run)


def test_where_the_guard_is_not_enforced_the_script_runs_once(monkeypatch):
    monkeypatch.setenv("DPDOCTOR_GUARD", "python")
    run, again = profiled(TEMPTING / "cast_in_loss.py", steps=1)
    assert again == [] and "not enforced" in finding(run, LOSS).patch.reason


def test_a_script_that_read_a_terminal_runs_once(tmp_path):
    (tmp_path / "train.py").write_text("input()\n" + (TEMPTING / "cast_in_loss.py").read_text())
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"yes\n")
    done = dpdoctor("profile", "--backend", "simulated", "--steps", 1, "train.py", cwd=tmp_path, stdin=terminal)
    os.close(keyboard), os.close(terminal)
    assert "again" not in done.stderr and "cannot be given twice" in " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("code", "given", "printed"),
    [
        ("input()", "a\nb", "'a' True"),
        ("sys.stdin.read()", "a\nb", "'a\\nb' True"),
        ("sys.stdin.buffer.read(1)", "a", "b'a' True"),
        ("list(sys.stdin)", "", "[] False"),
        ("sys.stdin.isatty()", "a", "False False"),
    ],
)
def test_reading_standard_input_is_noted_and_gives_the_same_data(code, given, printed):
    command = [sys.executable, "-c", READS, code]
    done = subprocess.run(command, input=given, env=environment(), capture_output=True, text=True)
    assert done.stdout.strip() == printed, done.stderr


def test_a_pipe_counts_as_input_if_an_argument_names_it_or_data_waits_in_it(tmp_path):
    os.mkfifo(tmp_path / "rows")
    assert is_fed_by_a_pipe(["train.py", f"--data={tmp_path}/rows"])
    kept, (reading, writing) = os.dup(0), os.pipe()
    try:
        os.dup2(reading, 0)
        assert not is_fed_by_a_pipe(["train.py", f"--data={tmp_path}", "x" * 5000])
        os.write(writing, b"rows")
        assert is_fed_by_a_pipe(["train.py"])
    finally:
        os.dup2(kept, 0)
        for descriptor in (kept, reading, writing):
            os.close(descriptor)
