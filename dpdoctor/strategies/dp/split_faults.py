"""Finds the faults in how one forward pass was split. They are decided together, so that only one is blamed."""

from __future__ import annotations

from typing import Literal, NamedTuple

from dpdoctor.analysis.batch import torch_chunks
from dpdoctor.analysis.error_messages import is_device_error, sizes_named
from dpdoctor.record.basics import Shape
from dpdoctor.strategies.dp.inspected import InspectedPass, is_square
from dpdoctor.strategies.dp.record import ReplicaOutput, SequenceLayer, SplitTensor, WholeArgument

_SHAPE_ERRORS = ("RuntimeError", "ValueError", "AssertionError", "IndexError")


class NonBatchSplit(NamedTuple):
    """A tensor that scatter split although it is not a batch."""

    tensor: SplitTensor
    kind: Literal["scalar", "state", "pairwise", "other"]
    # Another argument, some of whose rows no replica got.
    truncated: SplitTensor | None = None


class UnsplitInput(NamedTuple):
    """A part of the batch that every replica received whole."""

    argument: WholeArgument
    # For an object: the array inside it that is the batch.
    member: str | None = None
    shape: Shape | None = None


def too_few_samples(inspected: InspectedPass) -> Literal["none", "one"] | None:
    """Return how many samples a replica had, if the pass failed because it had so few."""
    crash, chunks = inspected.crash, inspected.chunks
    others = [tensor for tensor in inspected.scattered if inspected.rows(tensor) != sum(chunks)]
    if crash is None or not chunks or not all(_is_repeated_per_gpu(inspected, tensor) for tensor in others):
        return None
    if crash.phase == "apply" and crash.replicas and min(crash.replicas) >= len(chunks):
        return "none"
    if 1 not in chunks or len(chunks) == 1 or is_device_error(crash.message):
        return None
    if "Expected more than 1 value per channel" in crash.message:
        return "one"
    alone = [place for place, rows in enumerate(chunks) if rows == 1]
    if len(alone) == len(chunks):
        return None
    # Such as `squeeze()`, which takes a lone sample's batch dimension too.
    ranks = ([len(shape.sizes) for shape in result.shapes if shape] for result in inspected.record.results)
    loses_a_dimension = crash.phase == "gather" and any(found and found[-1] < found[0] for found in ranks)
    return "one" if crash.replicas == alone or loses_a_dimension else None


def split_along_time(inspected: InspectedPass) -> tuple[SplitTensor, SequenceLayer] | None:
    """Return a tensor that was split along time, and the sequence layer whose input shows it."""
    layers, dim = inspected.record.sequence_layers, inspected.record.dim
    tensors = inspected.scattered
    if not layers or dim not in (0, 1) or any(layer.batch == t.chunks[0] for layer in layers for t in tensors):
        return None
    layer = layers[0]
    for tensor in tensors:
        share = tensor.chunks[0]
        if len(tensor.shape.sizes) < 2 or share == inspected.rows(tensor) or layer.batch != tensor.shape.sizes[1 - dim]:
            continue
        # A layer may run over a shortened sequence, but a true batch is a whole number of shares.
        if layer.steps == share or (layer.steps < share and layer.batch % share and tensor is inspected.batch):
            return tensor, layer
    return None


def gathered_along_time(inspected: InspectedPass) -> ReplicaOutput | None:
    """Return the main output, if its batch is in dimension 1 and the script then failed on the batch's size."""
    error, chunks, calls = inspected.trace.error, inspected.chunks, inspected.trace.calls
    if (
        error is None
        or inspected.record.failure
        or not inspected.record.results
        or not calls
        or calls[-1].id != inspected.record.call
    ):
        return None
    result = inspected.record.results[0]
    shapes = [shape.sizes for shape in result.shapes if shape and len(shape.sizes) == 3]
    if (
        inspected.record.dim != 0
        or len(chunks) < 2
        or [sizes[1] for sizes in shapes] != chunks
        or shapes[0][0] == chunks[0]
    ):
        return None
    named = sizes_named(error.message)
    is_about_the_batch = "must be of size batch_size" in error.message or {sum(chunks), chunks[0]} <= set(named)
    return result if error.type in _SHAPE_ERRORS and is_about_the_batch else None


def non_batch_split(inspected: InspectedPass) -> NonBatchSplit | None:
    """Return the tensor that was split although it is not a batch, if there is one."""
    crash, batch = inspected.crash, inspected.batch
    if crash is not None and crash.phase == "scatter":
        scalar = next((tensor for tensor in inspected.record.tensors if not tensor.shape.sizes), None)
        return NonBatchSplit(scalar, "scalar") if scalar and "dimension" in crash.message else None
    if batch is None or split_along_time(inspected) or _list_of_samples(inspected):
        return None
    tensors = inspected.scattered
    fewest = min(tensors, key=lambda tensor: len(torch_chunks(inspected.rows(tensor), inspected.record.gpus or 1)))
    for tensor in tensors:
        if sum(tensor.chunks) < inspected.rows(tensor) and (
            tensor is batch or not _is_repeated_per_gpu(inspected, tensor)
        ):
            return NonBatchSplit(fewest, _kind(inspected, fewest), tensor) if fewest is not tensor else None
    for tensor in tensors:
        is_changed = tensor.chunks[0] < inspected.rows(tensor)
        if (is_changed and _is_not_a_batch(inspected, tensor)) or _explains_crash(inspected, tensor):
            return NonBatchSplit(tensor, _kind(inspected, tensor))
    return None


def _is_repeated_per_gpu(inspected: InspectedPass, tensor: SplitTensor) -> bool:
    """Return whether the tensor looks repeated once for each GPU, so that every chunk is a full copy."""
    return inspected.rows(tensor) == inspected.record.gpus or inspected.rows(tensor) in [
        inspected.record.gpus * size for other in inspected.record.tensors for size in other.shape.sizes[1:]
    ]


def _kind(inspected: InspectedPass, tensor: SplitTensor) -> Literal["state", "pairwise", "other"]:
    sizes, batch = tensor.shape.sizes, inspected.batch
    if is_square(tensor):
        return "pairwise"
    is_state = batch and inspected.record.dim == 0 and len(sizes) == 3 and sizes[0] != sizes[1] == inspected.rows(batch)
    return "state" if is_state else "other"


def _is_not_a_batch(inspected: InspectedPass, tensor: SplitTensor) -> bool:
    """Return whether the tensor cannot be a batch. A different size is not enough: it may be a second batch."""
    batch = inspected.batch
    if batch is None or inspected.rows(tensor) == inspected.rows(batch):
        return False
    if _kind(inspected, tensor) == "pairwise":
        alike = (tensor.shape.sizes[1:], tensor.shape.dtype) == (batch.shape.sizes[1:], batch.shape.dtype)
        return not alike and inspected.rows(tensor) in batch.shape.sizes
    return tensor.reused and not batch.reused and inspected.rows(tensor) % len(tensor.chunks) != 0


def _explains_crash(inspected: InspectedPass, tensor: SplitTensor) -> bool:
    crash, batch = inspected.crash, inspected.batch
    if crash is None or batch is None or crash.phase != "apply" or crash.type not in _SHAPE_ERRORS:
        return False
    kind, rows, named = _kind(inspected, tensor), inspected.rows(tensor), sizes_named(crash.message)
    if is_device_error(crash.message) or (tensor is batch and len(inspected.record.tensors) == 1):
        return False
    if not crash.replicas:
        # Torch found that the arguments came in different numbers of chunks.
        return len(tensor.chunks) < len(batch.chunks)
    if kind == "state":
        return rows in named and batch.chunks[0] in named
    if rows == inspected.rows(batch) and (kind != "pairwise" or named.count(tensor.chunks[0]) + named.count(rows) < 3):
        return False
    # Small numbers turn up in any message, so it must show the chunk's shape, or compare nothing else.
    shape = inspected.chunk_shape(tensor)
    runs = {tuple(named[start : start + len(shape)]) for start in range(len(named))}
    if kind == "other" and runs.isdisjoint({shape, shape[::-1]}) and not set(named) <= {rows, *tensor.chunks}:
        return False
    return tensor.chunks[0] < rows and rows in named and not set(tensor.chunks).isdisjoint(named)


def unsplit_input(inspected: InspectedPass) -> UnsplitInput | None:
    """Return the list or object that holds a part of the batch and was not split, if there is one."""
    if inspected.record.replicas < 2:
        return None
    for argument in inspected.record.whole:
        if argument.length is not None and _list_is_misused(inspected, argument):
            return UnsplitInput(argument)
        for member, shape in argument.arrays.items():
            if _array_is_misused(inspected, shape.sizes[min(inspected.record.dim, len(shape.sizes) - 1)]):
                return UnsplitInput(argument, member, shape)
    return None


def _list_of_samples(inspected: InspectedPass) -> bool:
    found = unsplit_input(inspected)
    return found is not None and any(
        tensor.path.startswith(f"{found.argument.path}[") for tensor in inspected.record.tensors
    )


def _list_is_misused(inspected: InspectedPass, argument: WholeArgument) -> bool:
    length = argument.length or 0
    inside = [tensor for tensor in inspected.record.tensors if tensor.path.startswith(f"{argument.path}[")]
    outside = [tensor for tensor in inspected.scattered if tensor not in inside]
    batch = next((tensor for tensor in outside if inspected.rows(tensor) == length), None)
    if batch is not None:
        return (
            argument.read_from_start
            or _all_return(inspected, length, batch)
            or _crash_compares(inspected, length, batch)
        )
    if outside and len(inside) < length:
        return False
    # The list is all there is. A tuple of tensors is as likely to be the parts of one batch.
    return argument.type == "list" and _all_return(inspected, length, inside[0] if inside else None)


def _array_is_misused(inspected: InspectedPass, rows: int) -> bool:
    crash, batch = inspected.crash, inspected.batch
    if batch is not None and inspected.rows(batch) != rows:
        return False
    if crash is not None and crash.phase == "apply" and is_device_error(crash.message):
        # Scatter would have moved it. An attribute of the module's is the likelier cause where there is one.
        return crash.stray is None or crash.stray.kind == "module"
    if batch is not None:
        return _all_return(inspected, rows, batch) or _crash_compares(inspected, rows, batch)
    return rows > 1 and (_all_return(inspected, rows, None) or _all_return_a_loss(inspected))


def _all_return(inspected: InspectedPass, rows: int, batch: SplitTensor | None) -> bool:
    """Return whether every replica returned results for the whole batch, and none for its chunk."""
    sizes = [
        {
            shape.sizes[inspected.record.dim] if shape and len(shape.sizes) > inspected.record.dim else None
            for shape in result.shapes
        }
        for result in inspected.record.results
    ]
    return {rows} in sizes and (batch is None or set(batch.chunks) not in sizes)


def _all_return_a_loss(inspected: InspectedPass) -> bool:
    shapes = [shape for result in inspected.record.results for shape in result.shapes]
    return bool(shapes) and all(shape is not None and shape.sizes in ((), (1,)) for shape in shapes)


def _crash_compares(inspected: InspectedPass, rows: int, batch: SplitTensor) -> bool:
    crash = inspected.crash
    if crash is None or crash.phase != "apply" or crash.type not in _SHAPE_ERRORS or is_device_error(crash.message):
        return False
    named = sizes_named(crash.message)
    return rows in named and batch.chunks[0] in named and rows not in batch.shape.sizes[1:]
