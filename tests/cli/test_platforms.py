"""Windows and Apple silicon, through doubles."""

import gzip
import subprocess
import sys

import pytest

from tests.support import DATA, environment, write_script

# The libraries are loaded first, because they would look for Windows's own modules.
AS_ON_WINDOWS = """
import signal, sys
import concurrent.futures.thread, ctypes, libcst, pandas, psutil, pynvml, rich.console, typer
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "grp", "posix", "pty", "pwd", "resource", "termios"]))
del signal.SIGHUP, signal.SIGKILL, signal.SIGALRM
"""
COMMAND_LINE = "from dpdoctor.cli import main; main()"
API = """
import dpdoctor
for call in (lambda: dpdoctor.profile("train.py"), lambda: dpdoctor.watch().__enter__()):
    try:
        call()
    except dpdoctor.DpdoctorError as error:
        print(error)
print(dpdoctor.load("run.json"))
"""
ON_A_MAC = """
import sys
import torch

torch._C._has_mps, torch._C._mps_is_available = True, lambda: True
torch.backends.mps.is_available.cache_clear()
assert torch.backends.mps.is_available() and torch.mps.is_available()

from dpdoctor.backends.choice import install_backend
from dpdoctor.compat import manifest
from dpdoctor.record.exchange import Settings

manifest.check(torch, [], skip=["cuda"])
install_backend(Settings("simulated", "h100", "nvlink", None, gpus=2))
assert not (torch.backends.mps.is_available() or torch.backends.mps.is_built())
assert not (torch.mps.is_available() or torch.mps.device_count())
assert torch.nn.DataParallel(torch.nn.Linear(1, 1).cuda()).device_ids == [0, 1]
try:
    import lightning, transformers
except ImportError:
    sys.exit()
assert transformers.TrainingArguments("out").n_gpu == 2
assert type(lightning.Trainer(devices=1, logger=False).accelerator).__name__ == "CUDAAccelerator"
"""


def python(folder, source, *words):
    command = [sys.executable, "-c", source, *words]
    return subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=600)


@pytest.fixture
def folder(tmp_path):
    write_script(tmp_path, "")
    (tmp_path / "run.json").write_bytes(gzip.decompress((DATA / "runs" / "format1_cuda.json.gz").read_bytes()))
    return tmp_path


@pytest.mark.parametrize("words", ["profile", "compare", "fix", "check", "fit train.py {batch}"])
def test_windows_is_told_to_use_wsl(folder, words):
    done = python(folder, AS_ON_WINDOWS + COMMAND_LINE, *words.split(), "train.py")
    assert done.returncode == 4 and "Use WSL" in done.stderr and "Traceback" not in done.stderr


def test_windows_shows_a_saved_run(folder):
    done = python(folder, AS_ON_WINDOWS + COMMAND_LINE, "report", "--html", "run.html", "run.json")
    assert done.returncode == 0 and "H200" in done.stdout and (folder / "run.html").exists(), done.stderr


def test_the_python_api_on_windows_names_wsl_and_opens_saved_runs(folder):
    done = python(folder, AS_ON_WINDOWS + API)
    assert done.stdout.count("Use WSL") == 2 and "H200" in done.stdout, done.stderr


@pytest.mark.simulator
def test_a_macs_own_gpu_is_hidden_from_a_simulation(tmp_path):
    done = python(tmp_path, ON_A_MAC)
    assert done.returncode == 0, done.stderr
