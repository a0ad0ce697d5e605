"""Scores simulated steps and the one-GPU what-if against the recorded one-GPU steps. Needs no GPU."""

import argparse
import json
import math
import re
import statistics
from collections.abc import Sequence

from dpdoctor.analysis.usage import usages
from dpdoctor.commands.profile import profile
from dpdoctor.commands.settings import Options
from dpdoctor.launch.target import parse_target
from dpdoctor.record.run import Run
from dpdoctor.strategies.dp.speed.stages import step_of

from .jobs import DATA, ROOT

_AIM = 1.5


def recorded() -> tuple[str, dict[str, float]]:
    """The GPU's name, and each job's median step."""
    setup, *rows = map(json.loads, (DATA / "one_gpu.jsonl").read_text().splitlines())
    return setup["gpu"], {row["job"]: statistics.median(row["seconds"]) for row in rows if row["section"] == "steps"}


def simulate(job: str, gpu_model: str, gpus: int) -> Run:
    script, *arguments = job.split()
    options = Options(backend="simulated", gpu_model=gpu_model, gpus=gpus, steps=3)
    return profile(parse_target([str(ROOT / script), *arguments]), options, lambda text: None, "discard")


def clock_seconds(on_one_gpu: Run) -> float:
    return sum(phase.seconds for phase in on_one_gpu.phases if phase.name != "data")


def estimate_seconds(on_several_gpus: Run) -> float:
    """What the rules take one GPU to need, knowing only the run on several."""
    step = step_of(on_several_gpus, list(usages(on_several_gpus)))
    return step.on_one_gpu().busy_seconds if step else math.nan


def _summary(name: str, ratios: Sequence[float]) -> str:
    factors = [max(ratio, 1 / ratio) for ratio in ratios]
    return (
        f"{name}: {sum(factor <= _AIM for factor in factors)} of {len(factors)} within {_AIM}×, "
        f"median {statistics.median(factors):.2f}×, worst {max(factors):.2f}×"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="a regular expression on the job's command line")
    pattern = parser.parse_args().match
    gpu_model, steps = recorded()
    clocks, estimates = [], []
    print("| Job | Measured, ms | Simulated, ms | Ratio | What-if, ms | Ratio |\n|---|--:|--:|--:|--:|--:|")
    for job in filter(re.compile(pattern).search, steps):
        clock, estimate = clock_seconds(simulate(job, gpu_model, 1)), estimate_seconds(simulate(job, gpu_model, 2))
        clocks.append(clock / steps[job])
        estimates.append(estimate / steps[job])
        label = re.sub(r".*/| --steps \d+", "", job)
        figures = f"{steps[job] * 1e3:.1f} | {clock * 1e3:.1f} | {clocks[-1]:.2f} | {estimate * 1e3:.1f}"
        print(f"| `{label}` | {figures} | {estimates[-1]:.2f} |", flush=True)
    if clocks:
        print(f"\n{_summary('Simulated', clocks)}\n{_summary('What-if', estimates)}")


if __name__ == "__main__":
    main()
