"""Prints the table of docs/accuracy.md: each case's predicted peaks against the measured ones.

Usage: python -m tools.accuracy_table [JOBS]
"""

import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cases import score

CASES = Path(score.__file__).parent


def row(folder: Path, case: dict) -> tuple[float, str]:
    run = score.profile(case, folder, "simulated")
    allocated, reserved = (
        max(score.peak_errors(case, run, key), key=abs) for key in ("peak_allocated_bytes", "peak_reserved_bytes")
    )
    predicted = max(device["peak_allocated_bytes"] for device in run["devices"])
    name = " ".join([str((folder / case["script"]).relative_to(CASES)), *case["args"]])
    peaks = f"{max(case['peak_allocated_bytes']) / score.MIB:,.0f} | {predicted / score.MIB:,.0f}"
    return abs(allocated), f"| `{name}` | {case['gpus']} | {peaks} | {allocated:+.2%} | {reserved:+.1%} |"


def main(jobs: str = "2") -> None:
    folders = (CASES, CASES / "pitfalls")
    cases = [(f, case) for f in folders for case in json.loads((f / "truth.json").read_text()) if "error" not in case]
    with ThreadPoolExecutor(int(jobs)) as pool:
        errors, rows = zip(*pool.map(lambda pair: row(*pair), cases), strict=True)
    print("| Case | GPUs | Measured, MiB | Predicted, MiB | Allocated | Reserved |\n|---|--:|--:|--:|--:|--:|")
    print("\n".join(rows))
    print(
        f"\nOf {len(rows)} cases, the median error is {statistics.median(errors):.2%} and the worst {max(errors):.2%}."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
