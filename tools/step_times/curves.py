"""Checks the speed-up's curves against simulated runs on each number of GPUs. Needs no GPU."""

import argparse
import statistics

from dpdoctor.commands.profile import profile
from dpdoctor.commands.settings import Options
from dpdoctor.launch.target import parse_target
from dpdoctor.record.run import Run


def simulate(job: str, gpus: int, link: str | None) -> Run:
    options = Options(backend="simulated", gpu_model="h200", gpus=gpus, link=link, steps=3)
    run = profile(parse_target(job.split()), options, lambda text: None, "discard")
    if not run.step_seconds:
        raise SystemExit(f"{job} made no step on {gpus} GPUs: {run.script.error or run.script.ending}.")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", help="a script and its arguments; it must keep its global batch on any GPUs")
    parser.add_argument("--link")
    arguments = parser.parse_args()
    errors = []
    print("| Job | GPUs | Simulated, ms | Replayed from 1 | From 2 | From 4 | From 8 |\n|---|--:|--:|--:|--:|--:|--:|")
    for job in arguments.jobs:
        runs = {gpus: simulate(job, gpus, arguments.link) for gpus in (1, 2, 4, 8)}
        strategy = next(iter(scaling.curves)) if (scaling := runs[2].scaling) else ""
        for gpus, run in runs.items():
            cells = []
            for source in runs.values():
                points = source.scaling.curves.get(strategy, []) if source.scaling and source is not run else []
                ratios = [point.step_seconds / run.step_seconds for point in points if point.gpus == gpus]
                cells.append(f"{ratios[0]:.2f}" if ratios else "")
                errors += [max(ratio, 1 / ratio) for ratio in ratios]
            print(f"| `{job}` | {gpus} | {run.step_seconds * 1e3:.1f} | {' | '.join(cells)} |", flush=True)
    ninth = statistics.quantiles(errors, n=10, method="inclusive")[-1]
    print(f"\nMedian {statistics.median(errors):.2f}×, nine in ten within {ninth:.2f}×, worst {max(errors):.2f}×")


if __name__ == "__main__":
    main()
