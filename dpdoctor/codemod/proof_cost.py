"""Estimates what a run with real values costs on the CPU, and chooses a batch that costs less."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dpdoctor.analysis.batch import batch_of, rows_of
from dpdoctor.analysis.phases import steady_steps
from dpdoctor.hardware.gpus import match_model
from dpdoctor.record.proof import SmallerBatch
from dpdoctor.record.run import Run
from dpdoctor.units import GIB, MIB

# A batch that costs no more than this is left as it is.
_SECONDS_A_STEP = 5.0
_BYTES = 3 * GIB
# What one core gets through, with the copying that a simulation adds.
_FLOPS_A_CORE = 15e9
# The share of a GPU's float32 rate that its kernels reach.
_GPU_EFFICIENCY = 0.65
_BYTES_A_SECOND = 1 * GIB
_HOST_BYTES_FOR_A_GPU_BYTE = 1.1
_BYTES_OF_A_PROCESS = 768 * MIB
_GROWING = ("input", "activation", "backward-temporary", "gathered-output", "loss")
_OF_A_REPLICA = ("replica", "replica-gradient")
# BatchNorm needs two rows in each chunk.
_FEWEST_ROWS = 2


@dataclass(frozen=True)
class Workload:
    """One step of the script as it is written."""

    seconds: float
    growing_bytes: int
    replica_bytes: int
    other_bytes: int
    processes: int
    # What a wrapper is given, and among how many GPUs it splits that. Zero if no batch was seen.
    rows: int
    replicas: int
    # The size of the training loader's batches, if there is one. A sample may give several rows.
    samples: int | None

    @classmethod
    def of(cls, run: Run, cores: int) -> Workload:
        held = [holding for device in run.devices if device.same_as is None for holding in device.at_peak]
        growing, replicas, workspaces = (
            sum(holding.bytes for holding in held if holding.category in kinds)
            for kinds in (_GROWING, _OF_A_REPLICA, ("workspace",))
        )
        other = sum(holding.bytes for holding in held) - growing - replicas - workspaces
        forward = sum(layer.flops for trace in run.processes for wrapper in trace.wrappers for layer in wrapper.layers)
        # The backward pass does twice the forward's work.
        seconds = (3 * forward or _flops_by_kernel_times(run)) / (_FLOPS_A_CORE * cores) + growing / _BYTES_A_SECOND
        calls = [call for trace in run.processes[:1] for call in trace.calls if call.with_gradients]
        batches = [(rows_of(batch), len(call.devices)) for call in calls if (batch := batch_of(call))]
        rows, gpus = max(batches, default=(0, 1))
        sizes = [loader.batch_size for trace in run.processes[:1] for loader in trace.loaders if loader.batch_size]
        samples = next((size for size in sizes if rows % size == 0), None)
        return cls(seconds, growing, replicas, other, len(run.processes), rows or samples or 0, gpus, samples)

    def seconds_a_step(self, smaller: SmallerBatch | None) -> float:
        return self.seconds * _share(smaller)

    def host_bytes(self, smaller: SmallerBatch | None) -> int:
        copies = (smaller.replicas - 1) / max(self.replicas - 1, 1) if smaller else 1
        held = self.growing_bytes * _share(smaller) + self.replica_bytes * copies + self.other_bytes
        return int(_HOST_BYTES_FOR_A_GPU_BYTE * held) + self.processes * _BYTES_OF_A_PROCESS

    def smaller(self, uneven: bool) -> SmallerBatch | None:
        """Return the largest batch that is cheap, or else the smallest. None if the script's own is either."""
        if self._is_cheap(None):
            return None
        samples, gpus = self.samples or self.rows, self.replicas
        # Unequal chunks move a row from the last to the first.
        fewest = _FEWEST_ROWS + (uneven and gpus > 1)
        sizes = [(size, gpus) for size in range(fewest * gpus, samples, gpus)][::-1]
        if gpus > 1:
            # Two replicas show how chunks are joined as well as more do.
            sizes += [(size, 2) for size in range(2 * fewest, min(samples, fewest * gpus), 2)][::-1]
            sizes += [(2 * _FEWEST_ROWS + 1, 2)] if uneven and samples > 2 * _FEWEST_ROWS + 1 else []
        batches = [SmallerBatch(size, samples, self.rows, used, self.samples is not None) for size, used in sizes]
        return next(filter(self._is_cheap, batches), batches[-1] if batches else None)

    def sizes(self, uneven: bool) -> list[SmallerBatch | None]:
        """Return the batches to try in turn. The last is None, for the script's own."""
        smaller = self.smaller(uneven)
        if smaller is None:
            return [None]
        if uneven and smaller.replicas == 2 and self.host_bytes(smaller) > _BYTES and not self._is_light(smaller):
            # The fewest rows that make unequal chunks. Not every model takes a chunk of one.
            return [replace(smaller, samples=3), smaller, None]
        return [smaller, None]

    def _is_light(self, smaller: SmallerBatch | None) -> bool:
        """Return whether the batch takes so little that a smaller one cannot save much."""
        return self.growing_bytes * _share(smaller) <= _BYTES / 8

    def _is_cheap(self, smaller: SmallerBatch | None) -> bool:
        fits = self.host_bytes(smaller) <= _BYTES or self._is_light(smaller)
        return fits and self.seconds_a_step(smaller) <= _SECONDS_A_STEP


def _flops_by_kernel_times(run: Run) -> float:
    """Return a step's arithmetic where no wrapper counted it. What ran on tensor cores counts for less than it is."""
    gpu = match_model(run.devices[0].name) if run.devices else None
    spans = (span for trace in run.processes for step in steady_steps(trace)[:1] for span in step)
    seconds = sum(work.arithmetic + work.cell_arithmetic for span in spans for work in (span.work or {}).values())
    return seconds * gpu.float32_tflops * 1e12 * _GPU_EFFICIENCY if gpu else 0.0


def _share(smaller: SmallerBatch | None) -> float:
    return smaller.samples / smaller.instead_of if smaller else 1.0
