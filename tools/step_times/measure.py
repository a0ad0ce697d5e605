"""Times jobs on a real GPU. Several processes build and warm up their jobs together, and then measure one at a time."""

import argparse
import contextlib
import gc
import json
import lzma
import platform
import statistics
import time
import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing as mp

from . import jobs
from .layers import run_layers
from .recording import Recorder, Row, record
from .train import Training

_WORKERS = 12
_LAYERS_IN_A_JOB = 50
_PHASES = ("forward", "backward", "update")


def _run_phases(training: Training, recorder: Recorder) -> None:
    for recorder.phase in _PHASES:
        getattr(training, recorder.phase)()


def _ops(training: Training, alone: Any) -> Row:
    return {"ops": record(partial(_run_phases, training), alone)}


def _laps(training: Training, steps: int) -> dict[str, float]:
    """Return how long the host takes over each phase."""
    laps: dict[str, list[float]] = {phase: [] for phase in _PHASES}
    for _ in range(steps):
        for phase in _PHASES:
            started = time.perf_counter()
            getattr(training, phase)()
            laps[phase].append(time.perf_counter() - started)
        torch.cuda.synchronize()
    return {phase: statistics.median(times[2:]) for phase, times in laps.items()}


@cache
def _probe() -> Training:
    """Return the job that is timed beside each other one, since a virtual machine's speed drifts."""
    training = Training(jobs.PROBE.split())
    training.step()
    return training


def _host(training: Training, alone: Any) -> Row:
    with alone:
        return {"seconds": _laps(training, 12), "probe": _laps(_probe(), 9)}


def _steps(training: Training, alone: Any) -> Row:
    """Return the mean step of each of five runs of three steps, with the GPU drained only between the runs."""
    seconds = []
    with alone:
        for _ in range(6):
            started = time.perf_counter()
            for _ in range(3):
                training.step()
            torch.cuda.synchronize()
            seconds.append((time.perf_counter() - started) / 3)
        probe = _laps(_probe(), 9)
        torch.cuda.empty_cache()
    return {"seconds": seconds[1:], "probe": probe}


# The profiler leaves launches slower, so the sets that record ops need a command of their own.
_SETS: dict[str, tuple[list[str], Callable[[Training, Any], Row]]] = {
    "kernels": (jobs.kernel_sweep(), _ops),
    "typical-layers": (jobs.TYPICAL_LAYERS, _ops),
    "host-ops": (jobs.host_sweep(), _ops),
    "host": (jobs.host_sweep(), _host),
    "first-check": (jobs.FIRST_CHECK, _steps),
    "second-check": (jobs.SECOND_CHECK, _steps),
    "data-parallel": (jobs.DATA_PARALLEL, _steps),
}


def _prepare(name: str, job: str, memory: Any) -> Callable[[Any], Row]:
    kind, seed, *_ = words = job.split()
    if kind in ("layers", "typical"):
        run = partial(run_layers, int(seed), _LAYERS_IN_A_JOB, kind == "typical")
        run()
        return lambda alone: {"ops": record(lambda _: run(), alone)}
    measure = _SETS[name][1]
    training = Training(words)
    # The jobs of a check are too large for many to share the GPU's memory.
    with memory if "check" in name else contextlib.nullcontext():
        training.step()
        # If recording makes torch compile again, it does so here.
        with Recorder() if "compile" in job and measure is _ops else contextlib.nullcontext():
            training.step()
        torch.cuda.empty_cache()
    if measure is not _ops:
        _probe()
    return partial(measure, training)


def _work(rank: int, rounds: list[tuple[str, list[str]]], folder: Path, barrier: Any, alone: Any, memory: Any) -> None:
    torch.set_num_threads(1)
    for name, batch in rounds:
        row: Row = {"job": batch[rank]} if rank < len(batch) else {}
        for is_ready in (False, True):
            try:
                if row and not is_ready:
                    measure = _prepare(name, row["job"], memory)
                elif row:
                    row |= measure(alone)
                    del measure
            except Exception:
                print(row.pop("job"), traceback.format_exc(limit=-2)[-400:], flush=True)
                row = {}
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            barrier.wait()
        if row:
            with alone, (folder / f"{name}.jsonl.xz").open("ab") as file:
                file.write(lzma.compress(json.dumps(_setup() | row).encode() + b"\n", preset=1))
        gc.collect()
        torch.cuda.empty_cache()
        if rank == 0:
            print(time.strftime("%X"), name, flush=True)


def _setup() -> Row:
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "kernel": platform.release()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="each set's rows are added to a file there")
    parser.add_argument("sets", nargs="+", choices=list(_SETS))
    args = parser.parse_args()
    starts = [(name, start) for name in args.sets for start in range(0, len(_SETS[name][0]), _WORKERS)]
    rounds = [(name, _SETS[name][0][start : start + _WORKERS]) for name, start in starts]
    context = mp.get_context("spawn")
    shared = context.Barrier(_WORKERS), context.Lock(), context.Semaphore(3)
    mp.spawn(_work, (rounds, args.folder, *shared), _WORKERS)


if __name__ == "__main__":
    main()
