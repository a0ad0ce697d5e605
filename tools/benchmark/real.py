"""The rows that need a GPU. One card is shown as four, which is fair for overheads and says nothing of speed-ups."""

import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from costs import DPDOCTOR, ROOT, SCRIPTS, Command, cost_of
from rows import Figure, Row

SCRIPT = SCRIPTS / "timed_steps.py"
PROFILE = [*DPDOCTOR, "profile", "--backend", "cuda"]
MODELS = {"resnet": "ResNet-50", "transformer": "a transformer", "tiny": "a tiny model"}
STEPS = 40
# By their places. The tracker times steps from the third, books the next few in full, and then skips repeats.
TIMED, BOOKED, REPEATED = slice(3, 16), slice(17, 22), slice(26, STEPS)

Steps = list[dict[str, float]]


def _steps_of(command: Command) -> Steps:
    words = [str(word) for word in (ROOT / "tools" / "splitgpu" / "splitgpu", 4, *command)]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def _median(runs: list[Steps], part: slice, key: str) -> float:
    return statistics.median(step[key] for steps in runs for step in steps[part])


def overhead(repeats: int) -> Iterator[Figure]:
    """A step's time on real GPUs against the plain script's, with torch.profiler beside it."""
    for kind, name in MODELS.items():
        commands = (
            [sys.executable, SCRIPT, kind, STEPS],
            [*PROFILE, "--steps", "all", SCRIPT, kind, STEPS, "--timed-until", TIMED.stop],
            [sys.executable, SCRIPT, kind, TIMED.stop, "--torch-profiler"],
        )
        rounds = [[_steps_of(command) for command in commands] for _ in range(repeats)]
        plain, probed, profiled = map(list, zip(*rounds, strict=True))
        step, whole = (_median(plain, slice(TIMED.start, None), key) for key in ("step", "whole"))
        yield Figure(f"{name}: the plain step", 1000 * whole, None, " ms")
        yield Figure("timed steps", _median(probed, TIMED, "whole") / whole, 1.03)
        yield Figure("steps that record memory", _median(probed, slice(BOOKED.start, None), "step") / step, 1.15)
        yield Figure("with the bookkeeping between them: early steps", _median(probed, BOOKED, "whole") / whole, None)
        yield Figure("and later steps that repeat", _median(probed, REPEATED, "whole") / whole, None)
        yield Figure("torch.profiler, with memory and stacks", _median(profiled, TIMED, "whole") / whole, None)


def report(repeats: int) -> Iterator[Figure]:
    """From the last step to the printed report, for ResNet-50 on 4 GPUs, against `import torch`."""
    waits, imports = [], []
    for _ in range(repeats):
        imports.append(cost_of([sys.executable, "-c", "import os, torch; os._exit(0)"]).wall_seconds)
        last = _steps_of([*PROFILE, SCRIPT, "resnet", STEPS])[-1]
        waits.append(time.time() - last["ended"])
    yield Figure(
        "last step to report, against `import torch`", statistics.median(waits) / statistics.median(imports), 1
    )


def _obstacle() -> str | None:
    if not (shutil.which("nvidia-smi") and shutil.which("nvcc")):
        return "it needs an NVIDIA GPU and nvcc"
    return None if importlib.util.find_spec("torchvision") else "it needs torchvision"


ROWS = [Row("overhead", overhead, _obstacle), Row("report", report, _obstacle)]
