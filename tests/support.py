"""Runs scripts under dpdoctor, for the tests."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from dpdoctor.commands.profile import profile
from dpdoctor.commands.settings import Options
from dpdoctor.launch.target import parse_target
from dpdoctor.record.decoding import decode
from dpdoctor.record.run import Run
from dpdoctor.units import format_seconds

ROOT = Path(__file__).resolve().parents[1]
CASES = ROOT / "tests" / "cases"
DATA = ROOT / "tests" / "data"
SAMPLES = ROOT / "sample_models"
SPLITGPU = ROOT / "tools" / "splitgpu" / "splitgpu"
MIB = 2**20

IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


def need(*libraries):
    """As `pytest.importorskip`, without the seconds that importing them here would take."""
    for library in libraries:
        if importlib.util.find_spec(library) is None:
            pytest.skip(f"needs {library}")


def write_script(folder, source, name="train.py"):
    """Writes `source` after the usual imports."""
    path = Path(folder, name)
    path.write_text(IMPORTS + textwrap.dedent(source), encoding="utf-8")
    return path


def line_of(path, text):
    """The number of the one line that holds `text`."""
    (number,) = [n for n, line in enumerate(Path(path).read_text(encoding="utf-8").split("\n"), 1) if text in line]
    return number


def profile_file(path, *args, **options):
    """Profiles from this process, which saves starting the command line. Simulated H200s unless told otherwise."""
    options = {"backend": "simulated", "gpu_model": "h200", "gpus": 4, "steps": "all", **options}
    run = profile(parse_target([str(path), *map(str, args)]), Options(**options), lambda text: None)
    bugs = [note for note in run.notes if "bug in dpdoctor" in note or "tracker failed" in note]
    assert not bugs, bugs
    assert_one_step_time(run)
    return run


def assert_one_step_time(run):
    """Each finding that gives a step's time gives the phases' sum, and none saves as much."""
    for found in run.findings if run.phases else ():
        quoted = re.findall(r"step takes (?:about )?([\d.,]+ m?s)|([\d.,]+ m?s) step", found.message)
        assert set(map("".join, quoted)) <= {format_seconds(run.step_seconds)}, found.message
        assert found.saves_seconds is None or 0 <= found.saves_seconds < run.step_seconds, found


def finding(run, rule):
    """The run's first finding by this rule, or None."""
    return next((found for found in run.findings if found.rule == rule), None)


def peaks(run):
    return [device.peak_allocated_bytes for device in run.devices]


def command_line(*words):
    return [sys.executable, "-m", "dpdoctor", *map(str, words)]


def environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if name not in ("DPDOCTOR_DEBUG", "COLUMNS")}
    return {
        **inherited,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        **extra,
    }


def dpdoctor(*words, cwd=None, env=None, before=(), **options):
    """Runs the command line as a user would."""
    command = [*map(str, before), *command_line(*words)]
    return subprocess.run(
        command, cwd=cwd, env=environment(**env or {}), capture_output=True, text=True, timeout=600, **options
    )


def profile_on(backend, script, *args, gpus=4, options=("--steps", "all")):
    """Profiles through the command line, on simulated H200s or on one real GPU shown as several."""
    before = [SPLITGPU, gpus] if backend == "cuda" else []
    simulated = ["--gpus", gpus, "--gpu-model", "h200"] if backend == "simulated" else []
    words = ["--backend", backend, *simulated, *options, "--no-patches", "--json", "-"]
    done = dpdoctor("profile", *words, script, *args, before=before)
    assert done.stdout, done.stderr
    return decode(Run, json.loads(done.stdout)), done
