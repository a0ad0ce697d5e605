"""The script sees what `python` would show it, and a report comes however it ends."""

import json
import os
import select
import signal
import subprocess
import sys

import pytest

from tests.support import command_line, dpdoctor, environment, line_of, write_script

SIMULATED = ("profile", "--backend", "simulated", "--gpus", 2)
MODEL = "model = nn.DataParallel(nn.Linear(8, 8)).cuda()\n"
STEP = "model(torch.randn(4, 8)).sum().backward()"

LOOKS_AROUND = """
import json, os, sys
print(json.dumps({
    "name": __name__, "file": __file__, "package": __package__, "spec": __spec__ and __spec__.name,
    "globals": sorted(globals()), "argv": sys.argv, "path": sys.path, "cwd": os.getcwd(), "stdin": sys.stdin.read(),
    "executable": sys.executable, "own sitecustomize": getattr(sys, "customised", False),
    "heavy": [name for name in ("torch", "typer", "rich", "pandas", "numpy", "msgspec") if name in sys.modules],
    "streams": [sys.stdout.fileno(), sys.stderr.fileno(), sys.stdout is sys.__stdout__],
}))
"""


@pytest.fixture(scope="module", autouse=True)
def quick_interpreters():
    """Here Python starts and ends exactly as it does for a user."""


@pytest.mark.parametrize("target", [["my project/train é.py"], ["-m", "package.train"], ["link.py"]], ids=str)
def test_the_script_sees_what_python_shows_it(tmp_path, target):
    for name in ("my project/train é.py", "package/train.py"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(LOOKS_AROUND)
    (tmp_path / "link.py").symlink_to(tmp_path / "package/train.py")
    (tmp_path / "custom").mkdir()
    (tmp_path / "custom/sitecustomize.py").write_text("import sys\nsys.customised = True\n")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "custom"), environment()["PYTHONPATH"]])}
    words = [*target, "--gpus", "9", "-m", "--", "--help", "a b"]
    plain = subprocess.check_output(
        [sys.executable, *words], cwd=tmp_path, env=environment(**env), input="typed", text=True
    )
    done = dpdoctor(*SIMULATED, *words, cwd=tmp_path, env=env, input="typed")
    assert json.loads(done.stdout.splitlines()[0]) == json.loads(plain)
    assert json.loads(plain)["own sitecustomize"]
    assert done.returncode == 4 and "never used a GPU" in done.stdout


def test_a_command_is_followed_and_visible_devices_set_in_the_script_count(tmp_path):
    source = f'import os\nos.environ["CUDA_VISIBLE_DEVICES"] = "5,2,7"\nos.chdir("/")\n{MODEL}{STEP}\nprint("noise")'
    write_script(tmp_path, source)
    shell = f"{sys.executable} train.py; true"
    done = dpdoctor("profile", "--backend", "simulated", "--json", "-", "--", "sh", "-c", shell, cwd=tmp_path)
    run = json.loads(done.stdout)
    assert [device["index"] for device in run["devices"]] == [0, 1, 2]
    assert run["devices"][0]["at_peak"][0]["file"] == "train.py"
    assert "noise" in done.stderr and "PREDICTED" in done.stderr


def test_an_error_in_a_replica_keeps_its_own_traceback_and_gets_a_report(tmp_path):
    script = write_script(
        tmp_path,
        """
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x) @ x
        nn.DataParallel(Net(8, 8)).cuda()(torch.randn(6, 8))
        """,
    )
    done = dpdoctor(*SIMULATED, "--json", "run.json", "train.py", cwd=tmp_path)
    error = json.loads((tmp_path / "run.json").read_text())["script"]["error"]
    assert done.returncode == 3
    assert (error["type"], error["file"], error["line"]) == ("RuntimeError", "train.py", line_of(script, "@ x"))
    assert "Original Traceback" in done.stderr and "dpdoctor/" not in done.stderr.replace(str(tmp_path), "")
    assert "cannot be multiplied" in " ".join(done.stdout.split()) and "GPU 0 peaks" in done.stdout
    assert "Original Traceback" in dpdoctor("report", "run.json", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("ending", "code", "kind"),
    [
        ("os._exit(7)", 3, "SystemExit"),
        ("os.kill(os.getpid(), 11)", 3, "SIGSEGV"),
        ("sys.exit(0)", 0, None),
        (f"import threading\nthreading.Thread(target=lambda: ({STEP}, 1 / 0)).start()", 3, "ZeroDivisionError"),
    ],
)
def test_abrupt_endings_still_give_a_report(tmp_path, ending, code, kind):
    script = write_script(tmp_path, f"import os, sys\n{MODEL}for step in range(3):\n    {STEP}\n{ending}")
    done = dpdoctor(*SIMULATED, "--json", "-", script)
    run = json.loads(done.stdout)
    assert (done.returncode, (run["script"]["error"] or {}).get("type")) == (code, kind)
    assert run["steps"] >= 2 and run["devices"][1]["peak_allocated_bytes"] > 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_prints_what_is_known(tmp_path, number):
    script = write_script(tmp_path, f"import time\n{MODEL}{STEP}\nprint('ready', flush=True)\ntime.sleep(600)")
    command = command_line(*SIMULATED, script)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment()) as run:
        assert run.stdout.readline() == "ready\n"
        run.send_signal(number)
        report, _ = run.communicate(timeout=60)
    assert run.returncode == 130
    assert "Interrupted" in report and "GPU 0 peaks" in report


def test_a_hung_script_is_ended_by_the_time_limit(tmp_path):
    (tmp_path / "hang.py").write_text("import time\ntime.sleep(600)\n")
    done = dpdoctor(*SIMULATED, "--timeout", 1, "hang.py", cwd=tmp_path)
    assert done.returncode == 3 and "time limit" in done.stdout


def test_a_checkpoint_survives_and_the_report_lists_what_was_held_back(tmp_path):
    write_script(
        tmp_path,
        f"{MODEL}{STEP}\ntorch.save(model.state_dict(), 'best.pt')\nmodel.load_state_dict(torch.load('best.pt'))",
    )
    (tmp_path / "best.pt").write_text("three weeks of training")
    done = dpdoctor(*SIMULATED, "train.py", cwd=tmp_path)
    assert done.returncode == 0 and "overwrite best.pt" in done.stdout
    assert (tmp_path / "best.pt").read_text() == "three weeks of training"

    done = dpdoctor(*SIMULATED, "--allow-writes", "train.py", cwd=tmp_path)
    assert "meaningless" in done.stdout
    assert (tmp_path / "best.pt").read_bytes().startswith(b"PK")


def test_a_model_with_no_loop_is_driven(tmp_path):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.head = nn.Embedding(100, 8), nn.Linear(8, 5)
            def forward(self, tokens, extra, mask=None):
                assert (tokens.dtype, extra.dtype, mask.dtype) == (torch.int64, torch.float16, torch.bool)
                return {"name": None, "logits": self.head(self.embed(tokens) * mask[..., None] + extra)}
        def build():
            return Net()
    """
    write_script(tmp_path, source, "net.py")
    inputs = ["--input", "mask=6x7:bool", "--input", "6x7:long:100", "--input", "6x7x8:fp16"]
    done = dpdoctor(*SIMULATED, "--json", "-", "--model", "net.py:build", *inputs, "--optimizer", "adamw", cwd=tmp_path)
    run = json.loads(done.stdout)
    assert (done.returncode, run["steps"]) == (0, 5), done.stderr
    assert run["processes"][0]["optimizers"][0]["type"] == "AdamW"
    assert {row["file"] for row in run["devices"][0]["at_peak"]} >= {"net.py", "synthetic_steps.py"}
    assert sorted(path.name for path in tmp_path.glob("*.*")) == ["net.py"]


def test_a_grandchild_does_not_outlive_a_killed_dpdoctor(tmp_path):
    script = write_script(tmp_path, f"import os\n{MODEL}print(os.getpid(), flush=True)\nwhile True:\n    {STEP}")
    command = command_line(*SIMULATED, "--steps", "all", "--", "sh", "-c", f"{sys.executable} {script}; true")
    env = environment(TMPDIR=str(tmp_path))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env) as run:
        assert int(run.stdout.readline())
        run.kill()
        run.wait()
        # The pipe closes when the last process that holds it has gone.
        assert select.select([run.stdout], [], [], 60)[0] and run.stdout.read() == b""
