"""Runs commands under tools/fakecards: torch's real CUDA allocator and NVML's real client, with no GPU."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dpdoctor.launch.torch_build import installed_torch
from tests.support import ROOT, environment

SCRIPTS = Path(__file__).with_name("scripts")
MARKS = [
    pytest.mark.simulator,
    pytest.mark.skipif(
        not (sys.platform == "linux" and installed_torch().has_cuda and shutil.which("cc")),
        reason="fakecards needs Linux, a CUDA build of torch and cc",
    ),
]


def uuid(card, prefix="GPU-a"):
    return f"{prefix}{card}000000-0000-0000-0000-000000000000"


def python_on_fakecards(*words, **variables):
    """Returns the JSON that the program printed. It must exit with 0."""
    inherited = {name: value for name, value in environment().items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [ROOT / "tools" / "fakecards" / "fakecards", sys.executable, *map(str, words)]
    env = {**inherited, "PYTHON": sys.executable, **variables}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return json.loads(done.stdout)


def dpdoctor_on_fakecards(command, *words, **variables):
    return python_on_fakecards("-m", "dpdoctor", command, "--json", "-", *words, **variables)
