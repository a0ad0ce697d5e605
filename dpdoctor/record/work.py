"""Describes what ops cost the host and a GPU, in the terms of the cost model."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace

HOST_TIMES = ("host", "planning")
# The kernel times that grow with the batch.
BATCH_TIMES = ("arithmetic", "memory", "cell_arithmetic")
GPU_TIMES = (*BATCH_TIMES, "fixed", "cells", "link", "host_copies")


@dataclass
class Work:
    """The cost of one op, or the sum over several on one GPU. Floats are seconds."""

    ops: int = 0
    # Running Python and launching the kernels.
    host: float = 0.0
    # cuDNN choosing a plan for each shape of convolution that is new to its thread.
    plans: int = 0
    planning: float = 0.0
    # A kernel's arithmetic, what its memory traffic takes beyond that, and the GPU time that no batch changes.
    arithmetic: float = 0.0
    memory: float = 0.0
    fixed: float = 0.0
    # An RNN waits for its cells to be launched or for their arithmetic, whichever is slower.
    cells: float = 0.0
    cell_arithmetic: float = 0.0
    # Copies between GPUs, and to or from the host.
    link: float = 0.0
    host_copies: float = 0.0
    # How often the host waited for the GPU.
    syncs: int = 0
    # The link's time that ran beside kernels or other collectives. Some of it may be an earlier span's.
    hidden: float = 0.0

    def __add__(self, other: Work) -> Work:
        return Work(*map(operator.add, vars(self).values(), vars(other).values()))

    def scaled(self, factor: float, *times: str) -> Work:
        """Return a copy with the named times multiplied by `factor`."""
        return replace(self, **{name: getattr(self, name) * factor for name in times})

    @property
    def host_seconds(self) -> float:
        return self.host + self.planning + self.cells

    @property
    def kernel_seconds(self) -> float:
        return self.arithmetic + self.memory + self.fixed + max(self.cells, self.cell_arithmetic)

    @property
    def gpu_seconds(self) -> float:
        return self.kernel_seconds + self.link + self.host_copies
