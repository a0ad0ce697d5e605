"""Times the single operations that the cost model's constants come from."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

Row = dict[str, Any]

# Batch, input channels, output channels, side, kernel, stride.
_CONVOLUTIONS = [
    (8, 16, 16, 16, 3, 1), (32, 3, 64, 224, 7, 2), (32, 64, 64, 56, 3, 1), (32, 64, 256, 56, 1, 1),
    (32, 256, 256, 14, 3, 1), (128, 128, 128, 56, 3, 1), (128, 1024, 256, 14, 1, 1),
]  # fmt: skip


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


def _train(module: nn.Module, source: torch.Tensor) -> None:
    module.zero_grad()
    output = module(source)
    (output[0] if isinstance(output, tuple) else output).sum().backward()


def _in_new_thread(action: Callable[[], object]) -> None:
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


def _chain(depth: int) -> nn.Module:
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(32, 32), nn.ReLU()))).cuda()


def copies() -> Iterator[Row]:
    for size in (1 << 12, 1 << 22, 1 << 27):
        host, gpu = torch.ones(size // 4), torch.ones(size // 4, device="cuda")
        yield {
            "bytes": size,
            "pageable": seconds(partial(gpu.copy_, host)),
            "pinned": seconds(partial(gpu.copy_, host.pin_memory())),
            "relu": seconds(gpu.relu, batch=10),
        }


def products() -> Iterator[Row]:
    for precision, dtype in [("float32", torch.float32), ("tf32", torch.float32), ("half", torch.bfloat16)]:
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        for rows, width in [(32, 4096), (128, 4096), (1024, 2048), (16384, 512), (8192, 4096)]:
            left, right = (torch.randn(count, width, device="cuda", dtype=dtype) for count in (rows, width))
            taken = seconds(partial(torch.mm, left, right), 3, 10)
            yield {"precision": precision, "rows": rows, "width": width, "seconds": taken}


def convolutions() -> Iterator[Row]:
    """cuDNN keeps its plans for each thread, so a new thread makes them again, or tunes them again."""
    for shape in _CONVOLUTIONS:
        batch, inputs, outputs, side, kernel, stride = shape
        layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False).cuda()
        source = torch.randn(batch, inputs, side, side, device="cuda", requires_grad=True)
        norm, forward = nn.BatchNorm2d(inputs).cuda(), partial(layer, source)
        row = {
            "shape": shape,
            "forward": seconds(forward, batch=5),
            "train": seconds(partial(_train, layer, source), batch=5),
            "batch_norm_train": seconds(partial(_train, norm, source), batch=5),
            "new_thread": seconds(partial(_in_new_thread, forward)),
        }
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            yield {**row, "new_thread_benchmark": seconds(partial(_in_new_thread, forward), 2)}


def recurrences() -> Iterator[Row]:
    for kind, width, layers, both_ways in [("GRU", 512, 1, False), ("GRU", 768, 3, True), ("LSTM", 256, 3, False)]:
        layer = getattr(nn, kind)(width, width, layers, bidirectional=both_ways).cuda()
        for batch in (16, 32, 256):
            source = torch.randn(100, batch, width, device="cuda")
            yield {
                "kind": kind, "width": width, "layers": layers, "both_ways": both_ways, "steps": 100, "batch": batch,
                "forward": seconds(partial(layer, source), 3), "train": seconds(partial(_train, layer, source), 3),
            }  # fmt: skip


def python() -> Iterator[Row]:
    source = torch.randn(8, 32, device="cuda")
    for depth in (1, 100):
        chain = _chain(depth)
        yield {
            "depth": depth,
            "forward": seconds(partial(chain, source), 15),
            "train": seconds(partial(_train, chain, source), 15),
            "empty_thread": seconds(partial(_in_new_thread, int), 15),
        }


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
