"""Joins each inspected forward pass with its process, its wrapper and the script's error."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from dpdoctor.record.run import Run
from dpdoctor.record.trace import Loader, Trace, Wrapper
from dpdoctor.strategies.dp.record import ForwardPass, PassFailure, ReplicaObservations, SplitTensor


@dataclass
class InspectedPass:
    """A recorded forward pass, with the facts that the correctness rules derive from it."""

    run: Run
    trace: Trace
    record: ForwardPass

    @property
    def wrapper(self) -> Wrapper | None:
        return None if self.record.wrapper is None else self.trace.wrappers[self.record.wrapper]

    @property
    def module_type(self) -> str:
        return self.wrapper.module_type if self.wrapper else "the module"

    @property
    def forward_name(self) -> str:
        return f"{self.wrapper.module_type}.forward" if self.wrapper else "the module's forward"

    @property
    def loader(self) -> Loader | None:
        return None if self.record.loader is None else self.trace.loaders[self.record.loader]

    @cached_property
    def crash(self) -> PassFailure | None:
        """The pass's failure, if it ended the script. None if the script caught it."""
        failure, error = self.record.failure, self.trace.error
        if failure is None or error is None or failure.message not in error.message:
            return None
        return failure if failure.type == error.type or f"Caught {failure.type} " in error.message else None

    @property
    def scattered(self) -> list[SplitTensor]:
        """The tensor arguments that scatter split among the replicas."""
        return [tensor for tensor in self.record.tensors if tensor.chunks]

    @cached_property
    def batch(self) -> SplitTensor | None:
        """The argument that is most likely to be the batch."""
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

    def argument_name(self, path: str) -> str:
        """Return a path such as `args[0]['image']` with `forward`'s name for the argument, where that is known."""
        match = re.match(r"args\[(\d+)]|kwargs\['(\w+)']", path)
        names = self.record.parameter_names
        if match is None or (match[1] and int(match[1]) >= len(names)):
            return path
        return (match[2] or names[int(match[1])]) + path[match.end() :]

    def rows(self, tensor: SplitTensor) -> int:
        """Return the tensor's size in the dimension that is split."""
        return tensor.shape.sizes[self.record.dim]

    def chunk_shape(self, tensor: SplitTensor) -> tuple[int, ...]:
        """Return the shape of the first replica's chunk of the tensor."""
        sizes = list(tensor.shape.sizes)
        sizes[self.record.dim] = tensor.chunks[0]
        return tuple(sizes)


def inspected_passes(run: Run) -> Iterator[InspectedPass]:
    """Return the run's inspected passes, with any that ended the script first."""
    found = [
        InspectedPass(run, trace, record)
        for trace in run.processes
        for record in trace.observations.of(ReplicaObservations).passes
    ]
    return iter(sorted(found, key=lambda each: each.crash is None))


def is_square(tensor: SplitTensor) -> bool:
    return len(tensor.shape.sizes) == 2 and len(set(tensor.shape.sizes)) == 1
