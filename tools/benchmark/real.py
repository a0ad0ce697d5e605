"""The rows that need a GPU. One card is shown as four, which is fair for overheads and says nothing of speed-ups."""

import importlib.util
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from costs import DPDOCTOR, ROOT, SCRIPTS, Command, cost_of
from rows import Figure, Row

SCRIPT = SCRIPTS / "timed_steps.py"
PROFILE = [*DPDOCTOR, "profile", "--backend", "cuda"]
# Each with its number of steps.
MODELS = {"resnet": ("ResNet-50", 24), "transformer": ("a transformer", 20), "tiny": ("a tiny model", 500)}
# The steps before those that dpdoctor times with its hooks off.
WARM_UP = 7
PROFILED_STEPS = 7


def _ends_of_steps(command: Command) -> list[float]:
    words = [str(word) for word in (ROOT / "tools" / "splitgpu" / "splitgpu", 4, *command)]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return [float(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("ended ")]


def _mean_step(ends: list[float]) -> float:
    """The mean step by the script's clock. As in dpdoctor's report, the slowest counts as the second slowest."""
    steps = sorted(after - before for before, after in itertools.pairwise(ends))
    return statistics.fmean([*steps[:-1], steps[-2]])


def _steps_without_dpdoctor(kind: str, steps: int) -> tuple[float, float]:
    """The plain step, and the step once the script has started torch.profiler."""
    ends = _ends_of_steps([sys.executable, SCRIPT, kind, steps + PROFILED_STEPS, steps])
    return _mean_step(ends[WARM_UP - 1 : steps]), _mean_step(ends[steps + 1 :])


def _steps_under_dpdoctor(kind: str, steps: int) -> tuple[float, float, float]:
    """The step that a default run reports, its steps that time the phases, and its steps that take stacks."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "run.json")
        _ends_of_steps([*PROFILE, "--no-patches", "--json", saved, SCRIPT, kind, steps])
        run = json.loads(saved.read_text())
    spans = run["processes"][0]["spans"]
    hooked = [sum(span["seconds"] for span in spans if span["step"] == step) for step in (3, 4, 5, 6)]
    # The faster of two, as one may meet a garbage collection.
    return sum(phase["seconds"] for phase in run["phases"]), min(hooked[:2]), min(hooked[2:])


def overhead(repeats: int) -> Iterator[Figure]:
    """A step's time on real GPUs against the plain script's, with torch.profiler beside it."""
    for kind, (name, steps) in MODELS.items():
        rounds = [(*_steps_without_dpdoctor(kind, steps), *_steps_under_dpdoctor(kind, steps)) for _ in range(repeats)]
        # A machine's speed drifts, so each time is set against the plain step of its own round.
        ratios = ([seconds / plain for seconds in others] for plain, *others in rounds)
        profiled, reported, timed, stacked = map(statistics.median, zip(*ratios, strict=True))
        yield Figure(f"{name}: the plain step", 1000 * statistics.median(each[0] for each in rounds), None, " ms")
        yield Figure("the step that dpdoctor reports", reported, 1.03)
        yield Figure("its hooked steps that time the phases", timed, None)
        yield Figure("its hooked steps that take stacks", stacked, None)
        yield Figure("torch.profiler, with memory and stacks", profiled, None)


def report(repeats: int) -> Iterator[Figure]:
    """From the last step to the printed report, for ResNet-50 on 4 GPUs, against `import torch`."""
    waits, imports = [], []
    for _ in range(repeats):
        imports.append(cost_of([sys.executable, "-c", "import os, torch; os._exit(0)"]).wall_seconds)
        last = _ends_of_steps([*PROFILE, SCRIPT, "resnet", MODELS["resnet"][1]])[-1]
        waits.append(time.time() - last)
    yield Figure(
        "last step to report, against `import torch`", statistics.median(waits) / statistics.median(imports), 1
    )


def _obstacle() -> str | None:
    if not (shutil.which("nvidia-smi") and shutil.which("nvcc")):
        return "it needs an NVIDIA GPU and nvcc"
    return None if importlib.util.find_spec("torchvision") else "it needs torchvision"


ROWS = [Row("overhead", overhead, _obstacle), Row("report", report, _obstacle)]
