"""Finds a call's batch, and how it is cut into chunks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from dpdoctor.record.run import Run
from dpdoctor.record.trace import Call, Transfer


def batch_of(call: Call) -> Transfer | None:
    """Return the input that stands for the batch: the largest of those with the commonest number of rows."""
    alike = Counter(rows_of(tensor) for tensor in call.inputs)
    return max(call.inputs, key=lambda tensor: (alike[rows_of(tensor)], tensor.bytes), default=None)


def rows_of(tensor: Transfer) -> int:
    return sum(tensor.chunks.values())


def rows_on_a_gpu(run: Run) -> int:
    """Return the most rows that one GPU trains on at once, or 0 if that is not known."""
    rows = [0]
    for trace in run.processes:
        batches = filter(None, (batch_of(call) for call in trace.calls if call.with_gradients))
        rows += (max(batch.chunks.values(), default=0) for batch in batches)
        direct = (
            call for call in trace.direct_calls if call.graphs and call.trainable_bytes and not call.holds_wrapper
        )
        rows += (call.shape.sizes[0] for call in direct if call.shape and call.shape.sizes)
    return max(rows)


def shares(transfer: Transfer) -> dict[int, float]:
    """Return each device's fraction of the rows."""
    rows = rows_of(transfer)
    return {device: count / max(rows, 1) for device, count in transfer.chunks.items()}


def torch_chunks(rows: int, gpus: int) -> list[int]:
    """Return the chunk sizes that `Tensor.chunk` gives. There may be fewer chunks than GPUs."""
    size = max(1, -(-rows // gpus))
    return [min(size, rows - start) for start in range(0, rows, size)]


def as_sum(chunks: Iterable[int]) -> str:
    return " + ".join(map(str, chunks))
