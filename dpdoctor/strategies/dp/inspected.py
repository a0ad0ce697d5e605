"""The passes that the probe inspected, each with its process, its wrapper and the script's fate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from dpdoctor.record.run import Run
from dpdoctor.record.trace import Loader, Trace, Wrapper
from dpdoctor.strategies.dp.record import Failure, Pass, ReplicaObservations, SplitTensor


@dataclass
class Inspected:
    run: Run
    trace: Trace
    seen: Pass

    @property
    def wrapper(self) -> Wrapper | None:
        return None if self.seen.wrapper is None else self.trace.wrappers[self.seen.wrapper]

    @property
    def module_type(self) -> str:
        return self.wrapper.module_type if self.wrapper else "the module"

    @property
    def loader(self) -> Loader | None:
        return None if self.seen.loader is None else self.trace.loaders[self.seen.loader]

    @cached_property
    def crash(self) -> Failure | None:
        """The pass's failure, if it ended the script. One that the script catches is its own affair."""
        failure, error = self.seen.failure, self.trace.error
        if failure is None or error is None or failure.message not in error.message:
            return None
        return failure if failure.type == error.type or f"Caught {failure.type} " in error.message else None

    @property
    def scattered(self) -> list[SplitTensor]:
        """The tensors of which the replicas got pieces."""
        return [tensor for tensor in self.seen.tensors if tensor.chunks]

    @cached_property
    def batch(self) -> SplitTensor | None:
        """The argument that best stands for the batch."""
        tensors = self.scattered
        votes = Counter(self.rows(tensor) for tensor in tensors if not is_square(tensor) and not tensor.reused)
        fetched = self.loader.batch_size if self.loader else None
        # Two RNN states outnumber their input, but a loader knows its batch, and states have it second.
        second = {size for tensor in tensors if len(tensor.shape.sizes) == 3 for size in tensor.shape.sizes[1:2]}
        first = self.rows(tensors[0]) if tensors else None

        def rank(tensor: SplitTensor) -> tuple[bool, bool, int]:
            rows = self.rows(tensor)
            return rows == fetched, rows == first and rows in second and not is_square(tensor), votes[rows]

        return max(tensors, key=rank, default=None)

    @property
    def chunks(self) -> list[int]:
        return self.batch.chunks if self.batch else []

    def rows(self, tensor: SplitTensor) -> int:
        return tensor.shape.sizes[self.seen.dim]

    def piece(self, tensor: SplitTensor) -> tuple[int, ...]:
        """The shape that the first replica got."""
        sizes = list(tensor.shape.sizes)
        sizes[self.seen.dim] = tensor.chunks[0]
        return tuple(sizes)


def inspected(run: Run) -> Iterator[Inspected]:
    """The pass that crashed comes first, since it has the most to say."""
    found = [
        Inspected(run, trace, seen)
        for trace in run.processes
        for seen in trace.observations.of(ReplicaObservations).passes
    ]
    return iter(sorted(found, key=lambda each: each.crash is None))


def is_square(tensor: SplitTensor) -> bool:
    return len(tensor.shape.sizes) == 2 and len(set(tensor.shape.sizes)) == 1
