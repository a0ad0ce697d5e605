"""Scores simulated steps against the recorded steps of a check. Needs no GPU."""

import argparse
import json
import lzma
import re
import statistics

from dpdoctor.commands.profile import profile
from dpdoctor.commands.settings import Options
from dpdoctor.launch.target import parse_target
from dpdoctor.record.run import Run

from .jobs import DATA


def simulate(job: str, gpu_model: str, calibration: str | None) -> Run:
    gpus = 4 if " dp" in job else 1
    options = Options(backend="simulated", gpu_model=gpu_model, gpus=gpus, steps=5, calibration=calibration)
    return profile(parse_target(["-m", "tools.step_times.train", *job.split()]), options, lambda text: None, "discard")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", help="a file of the data folder, such as second-check")
    parser.add_argument("--match", default="", help="a regular expression on the job")
    parser.add_argument("--calibration")
    args = parser.parse_args()
    with lzma.open(DATA / f"{args.check}.jsonl.xz") as lines:
        rows = [row for row in map(json.loads, lines) if re.search(args.match, row["job"])]
    factors, held = [], 0
    print("| Job | Measured, ms | Estimated, ms | Range | Ratio |\n|---|--:|--:|--:|--:|")
    for row in sorted(rows, key=lambda row: row["job"]):
        measured, run = statistics.median(row["seconds"]), simulate(row["job"], row["gpu"], args.calibration)
        ratio, (low, high) = run.step_seconds / measured, run.step_range_seconds or (0, 0)
        factors.append(max(ratio, 1 / ratio))
        held += low <= measured <= high
        figures = f"{measured * 1e3:.1f} | {run.step_seconds * 1e3:.1f} | {low * 1e3:.0f} to {high * 1e3:.0f}"
        print(f"| `{row['job'].partition(':')[2]}` | {figures} | {ratio:.2f} |", flush=True)
    summary = f"Off by a median of {statistics.median(factors):.2f}×, and at worst {max(factors):.2f}×."
    print(f"\n{summary} The range holds {held} of {len(rows)}.")


if __name__ == "__main__":
    main()
