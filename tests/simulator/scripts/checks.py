"""Runs a script's `check_...` functions in one process, and writes each one's outcome to the file named first.

Any further arguments pick checks by name. Where a script states what CUDA does, it also runs on two real GPUs:

    tools/splitgpu/splitgpu 2 python tests/simulator/scripts/cuda_api.py /dev/stdout
"""

import contextlib
import gc
import json
import sys
import traceback
import warnings

import torch


def main(namespace, extra=()):
    warnings.simplefilter("ignore")
    checks = {name.removeprefix("check_"): check for name, check in namespace.items() if name.startswith("check_")}
    with open(sys.argv[1], "w", encoding="utf-8") as outcomes:
        for name, check in [*checks.items(), *dict(extra).items()]:
            if not sys.argv[2:] or name in sys.argv[2:]:
                print(json.dumps([name, outcome_of(check)]), file=outcomes, flush=True)


def outcome_of(check):
    torch.manual_seed(0)
    try:
        check()
    except Exception:
        return traceback.format_exc()
    return None


@contextlib.contextmanager
def raises(kind, text=""):
    try:
        yield
    except kind as error:
        assert text in str(error), error
        assert "privateuse" not in str(error).lower(), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def allocated(device=0):
    gc.collect(0)
    return torch.cuda.memory_allocated(device)


def peak_of(work):
    """How far the work raises GPU 0's memory."""
    before = allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before
