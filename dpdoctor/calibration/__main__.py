"""Takes one part of a calibration in a process of its own, and prints each result as a line of JSON."""

from __future__ import annotations

import json
import sys

from dpdoctor.calibration import one_gpu, peers

if __name__ == "__main__":
    part, *arguments = sys.argv[1:]
    parts = {"one-gpu": one_gpu.measure, "copies": peers.copy_patterns, "ring": peers.all_reduce}
    for result in parts[part](*map(json.loads, arguments)):  # type: ignore[operator]
        print(json.dumps({"result": result}), flush=True)
