"""Times the first GPU's kernels, the host, and uploads."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from dpdoctor.calibration.network import INPUT_SHAPE, TinyNetwork
from dpdoctor.hardware.probes import Probe, all_probes
from dpdoctor.units import MIB

# More than most processors cache, as a batch is not in the cache either.
_UPLOAD_BYTES = 128 * MIB
# The host's speed drifts, so it is timed in several turns, between the kernels.
_HOST_TURNS = 6


def seconds_of(action: Callable[[], object], launches: int = 1, devices: tuple[int, ...] = (0,)) -> float:
    """Return the median time of an action that is launched several times in a row, after one warm-up."""
    times = []
    for count in (1, launches, launches, launches):
        started = time.perf_counter()
        for _ in range(count):
            action()
        for device in devices:
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - started) / count)
    return statistics.median(times[1:])


def _action(probe: Probe) -> Callable[[], object]:
    def tensor(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.float16 if probe.precision == "half" else torch.float32)

    if probe.op == "product":
        rows, before, after = probe.sizes
        return partial(F.linear, tensor(rows, before), tensor(after, before))
    if probe.op == "convolution":
        batch, before, after, side, size, groups = probe.sizes
        operands = tensor(batch, before, side, side), tensor(after, before // groups, size, size), None
        options = [1, 1], [size // 2] * 2, [1, 1], False, [0, 0], groups
        if probe.direction == "forward":
            return partial(torch.ops.aten.convolution, *operands, *options)
        wanted = [probe.direction == "input", probe.direction == "weight", False]
        return partial(
            torch.ops.aten.convolution_backward, tensor(batch, after, side, side), *operands, *options, wanted
        )
    if probe.op == "attention":
        backend = SDPBackend.FLASH_ATTENTION if probe.attention_backend == "flash" else SDPBackend.EFFICIENT_ATTENTION
        query, key, value = (tensor(*probe.sizes) for _ in range(3))
        return partial(sdpa_kernel(backend)(F.scaled_dot_product_attention), query, key, value)
    if probe.op == "native_batch_norm":
        return partial(nn.BatchNorm2d(probe.sizes[1], device="cuda"), tensor(*probe.sizes))
    return partial(torch.add, tensor(*probe.sizes), tensor(*probe.sizes))


def _kernels(probes: list[Probe]) -> Iterator[tuple[str, float]]:
    for probe in probes:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = probe.precision == "tf32"
        # An older GPU lacks some kernels, such as flash attention. Their group then keeps the model's times.
        with contextlib.suppress(RuntimeError), torch.no_grad():
            yield probe.name, seconds_of(_action(probe), launches=20)
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False


def _host_laps(steps: int) -> Iterator[tuple[str, float]]:
    model = TinyNetwork().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    images, labels = torch.randn(INPUT_SHAPE, device="cuda"), torch.zeros(INPUT_SHAPE[0], device="cuda").long()
    for step in range(steps):
        started = time.perf_counter()
        loss = F.cross_entropy(model(images), labels)
        forward = time.perf_counter()
        loss.backward()
        backward = time.perf_counter()
        optimizer.step()
        optimizer.zero_grad()
        if step > 2:
            yield from {"forward": forward - started, "backward": backward - forward}.items()
            yield "update", time.perf_counter() - backward
        torch.cuda.synchronize()


def _plan_seconds() -> float:
    """Return what a convolution's shape costs in a new thread, as DataParallel's are."""
    widths = [32, 64, 96, 128, 192, 256]
    layers = [nn.Conv2d(x, y, size, padding="same") for x in widths for y, size in [(2 * x, 3), (x, 1)]]
    inputs = [torch.randn(8, layer.in_channels, 28, 28, device="cuda") for layer in layers]
    layers = [layer.cuda() for layer in layers]

    def forward() -> None:
        for layer, images in zip(layers, inputs, strict=True):
            layer(images)

    def in_new_thread() -> None:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(forward).result()

    return max(1e-6, (seconds_of(in_new_thread) - seconds_of(forward)) / len(layers))


def measure() -> Iterator[dict[str, Any]]:
    """Yield parts of a `Calibration`'s fields. The first says what the GPUs are, and is empty if there are none."""
    if not torch.cuda.is_available():
        yield {}
        return
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    yield {
        "gpu_name": gpus[0].name,
        "capability": [gpus[0].major, gpus[0].minor],
        "memory_bytes": gpus[0].total_memory,
        "gpus": len(gpus),
        "torch": torch.__version__,
        "shares_one_gpu": len({str(gpu.uuid) for gpu in gpus}) < len(gpus),
    }
    kernels: dict[str, float] = {}
    laps: list[tuple[str, float]] = []
    for turn in range(_HOST_TURNS):
        laps += _host_laps(40)
        for name, seconds in _kernels(all_probes()[turn::_HOST_TURNS]):
            kernels[name] = seconds
            yield {"kernels": kernels}
    host = {phase: statistics.median(seconds for name, seconds in laps if name == phase) for phase, _ in laps[:3]}
    yield {"host": host | {"plan": _plan_seconds()}}
    pageable = torch.ones(_UPLOAD_BYTES, dtype=torch.uint8)
    sources = {"pageable": pageable, "pinned": pageable.pin_memory()}
    yield {"uploads": {name: _UPLOAD_BYTES / seconds_of(source.cuda, 5) for name, source in sources.items()}}
