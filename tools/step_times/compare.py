"""Scores simulated steps against the recorded steps of a check. Needs no GPU."""

import argparse
import functools
import json
import lzma
import re
import statistics
from typing import Any

from dpdoctor.commands.profile import profile
from dpdoctor.commands.settings import Options
from dpdoctor.launch.target import parse_target
from dpdoctor.record.run import Run

from .jobs import DATA


@functools.cache
def simulate(job: str, gpu_model: str, calibration: str | None) -> Run:
    gpus = 4 if " dp" in job else 1
    options = Options(backend="simulated", gpu_model=gpu_model, gpus=gpus, steps=5, calibration=calibration)
    module = [] if ".py" in job else ["-m", "tools.step_times.train"]
    return profile(parse_target([*module, *job.split()]), options, lambda text: None, "discard")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", help="files of the data folder, such as second-check")
    parser.add_argument("--match", default="", help="a regular expression on the job")
    parser.add_argument("--calibration")
    args = parser.parse_args()
    for check in args.checks:
        with lzma.open(DATA / f"{check}.jsonl.xz") as lines:
            score([row for row in map(json.loads, lines) if re.search(args.match, row["job"])], args.calibration)


def score(rows: list[dict[str, Any]], calibration: str | None) -> None:
    factors, held = [], 0
    print("| Job | Measured, ms | Estimated, ms | Range | Ratio |\n|---|--:|--:|--:|--:|")
    for row in sorted(rows, key=lambda row: row["job"]):
        measured, run = statistics.median(row["seconds"]), simulate(row["job"], row["gpu"], calibration)
        # The recorded steps wait for no data.
        waited = sum(phase.seconds for phase in run.phases if phase.name == "data")
        step, low, high = (seconds - waited for seconds in (run.step_seconds, *(run.step_range_seconds or (0, 0))))
        ratio = step / measured
        factors.append(max(ratio, 1 / ratio))
        held += low <= measured <= high
        figures = f"{measured * 1e3:.1f} | {step * 1e3:.1f} | {low * 1e3:.0f} to {high * 1e3:.0f}"
        print(f"| `{re.sub('.*[:/]', '', row['job'])}` | {figures} | {ratio:.2f} |", flush=True)
    summary = f"Off by a median of {statistics.median(factors):.2f}×, and at worst {max(factors):.2f}×."
    print(f"\n{summary} The range holds {held} of {len(rows)}.")


if __name__ == "__main__":
    main()
