"""Records the CUDA allocator's history of a script, as test data for the cuda backend and the allocator model.

Usage: splitgpu N python record_history.py OUT.json.gz SCRIPT [ARGS...]
"""

import gzip
import json
import os
import runpy
import sys

import torch

FIELDS = ("action", "addr", "size", "stream")


def main(target: str, script: str, *args: str) -> None:
    torch.cuda.memory._record_memory_history(context=None)
    sys.argv = [script, *args]
    alive = runpy.run_path(script, run_name="__main__")
    snapshot = torch.cuda.memory._snapshot()
    devices = [
        {
            "entries": [[entry.get(field, 0) for field in FIELDS] for entry in entries],
            "peak_allocated_bytes": torch.cuda.max_memory_allocated(device),
            "peak_reserved_bytes": torch.cuda.max_memory_reserved(device),
            "allocated_bytes": torch.cuda.memory_allocated(device),
        }
        for device, entries in enumerate(snapshot["device_traces"][:2])
    ]
    del alive
    recording = {
        "command": " ".join([os.path.basename(script), *args]),
        "stack": f"torch {torch.__version__}, {torch.cuda.get_device_name(0)}",
        "allocator": os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""),
        "fields": FIELDS,
        "devices": devices,
    }
    with gzip.open(target, "wt") as file:
        json.dump(recording, file, separators=(",", ":"))


if __name__ == "__main__":
    main(*sys.argv[1:])
