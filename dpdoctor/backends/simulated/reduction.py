"""The staging buffer that CUDA's reductions take when several thread blocks share one result.

It follows from how the kernel is laid out over the GPU. A bias gradient's can exceed 100 MiB.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from dpdoctor.hardware.gpus import GpuModel

_MAX_THREADS = 512
_WARP = 32
_FEWEST_VALUES_PER_THREAD = 16
_MAX_VALUES_PER_THREAD = 256


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def _power_of_two_within(number: int, limit: int) -> int:
    return min(1 << (max(number, 1).bit_length() - 1), limit)


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return (stride, size) pairs, innermost first, with neighbours in memory joined."""
    merged: list[tuple[int, int]] = []
    for stride, size in sorted(axis for axis in axes if axis[1] > 1):
        if merged and merged[-1][0] * merged[-1][1] == stride:
            merged[-1] = merged[-1][0], merged[-1][1] * size
        else:
            merged.append((stride, size))
    return merged


def staging_bytes(
    shape: Sequence[int],
    strides: Sequence[int],
    reduced: set[int],
    itemsize: int,
    accumulator_bytes: int,
    gpu: GpuModel,
) -> tuple[int, int]:
    """Return the sizes of the buffer and of its semaphores, or two zeros."""
    axes = list(zip(strides, shape, strict=True))
    folded = _merged([axis for dim, axis in enumerate(axes) if dim in reduced])
    kept = _merged([axis for dim, axis in enumerate(axes) if dim not in reduced])
    inputs, outputs = math.prod(size for _, size in folded), math.prod(size for _, size in kept)
    if not folded or 0 in shape:
        return 0, 0

    along_memory = not kept or folded[0][0] < kept[0][0]
    vector = 1
    if along_memory:
        loads_vectors = folded[0][0] == 1 and inputs >= 128 and len(folded) == 1
        across, down = inputs // (16 // min(itemsize, 4) if loads_vectors else 1), outputs
    else:
        if kept[0][0] == 1:
            vector = math.gcd(4, kept[0][1], *(stride for stride, _ in [*kept[1:], *folded]))
        across, down = outputs // vector, inputs
    threads = _MAX_THREADS // vector
    height = _power_of_two_within(down, threads // _power_of_two_within(across, _WARP))
    width = _power_of_two_within(across, threads // height)

    values_per_thread = _ceil(inputs, width) if along_memory else inputs
    if values_per_thread < min(16 * height, _MAX_VALUES_PER_THREAD):
        return 0, 0
    values_per_thread = _ceil(values_per_thread, height)
    grid = outputs if along_memory else _ceil(outputs // vector, width)
    full_grid = gpu.multiprocessors * (gpu.threads_per_multiprocessor // (width * height))
    if values_per_thread < _MAX_VALUES_PER_THREAD or grid > full_grid:
        return 0, 0
    sharers = max(
        min(_ceil(full_grid, grid), _ceil(values_per_thread, _FEWEST_VALUES_PER_THREAD)),
        _ceil(values_per_thread, _MAX_VALUES_PER_THREAD),
    )
    if sharers == 1:
        return 0, 0
    return accumulator_bytes * outputs * sharers * (1 if along_memory else width * vector), 4 * grid
