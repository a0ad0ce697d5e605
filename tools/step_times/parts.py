"""Times the phases of DataParallel, and prints a line of JSON for each. Needs four devices."""

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

Row = dict[str, Any]


def seconds(action: Callable[[], object], repeats: int = 5, batch: int = 1) -> float:
    """The median, after one warm-up."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(batch):
            action()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / batch)
    return statistics.median(times[1:])


def _chain(depth: int) -> nn.Module:
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(32, 32), nn.ReLU()))).cuda()


def wrapper_phases() -> Iterator[Row]:
    """Needs several devices. The layers are tiny, so what is timed is the host."""
    source = torch.randn(8, 32)
    for depth in (1, 100):
        for count in (2, 4):
            wrapper = nn.DataParallel(_chain(depth), list(range(count)))
            laps: dict[str, list[float]] = defaultdict(list)
            for _ in range(15):
                wrapper.zero_grad()
                _phases_once(wrapper, source, laps)
            yield {"depth": depth, "replicas": count, **{name: statistics.median(laps[name]) for name in laps}}


def _phases_once(wrapper: Any, source: torch.Tensor, laps: dict[str, list[float]]) -> None:
    def lap(name: str, action: Callable[..., Any], *args: Any) -> Any:
        started = time.perf_counter()
        result = action(*args)
        laps[name].append(time.perf_counter() - started)
        return result

    inputs, keywords = lap("scatter", wrapper.scatter, (source,), {}, wrapper.device_ids)
    replicas = lap("replicate", wrapper.replicate, wrapper.module, wrapper.device_ids)
    outputs = lap("apply", wrapper.parallel_apply, replicas, inputs, keywords)
    lap("backward_and_reduce", lap("gather", wrapper.gather, outputs, 0).sum().backward)


def wrapped_convolutions() -> Iterator[Row]:
    """Needs several devices. Forward passes of ten tiny convolutions, each of another shape."""
    network = nn.Sequential(*(nn.Conv2d(8 * n, 8 * n + 8, 3, padding=1) for n in range(1, 11))).cuda()
    source = torch.randn(16, 8, 16, 16, device="cuda")
    for count in (1, 2, 4):
        forward = partial(nn.DataParallel(network, list(range(count))), source)
        row = {"replicas": count, "plain": seconds(forward)}
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            yield {**row, "benchmark": seconds(forward, 2)}


if __name__ == "__main__":
    for section in (wrapper_phases, wrapped_convolutions):
        for found in section():
            print(json.dumps({"section": section.__name__, **found}))
