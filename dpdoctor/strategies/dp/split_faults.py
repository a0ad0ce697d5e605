"""What went wrong in the way that one pass was split. Each fault has one cause, so the tests are in one place."""

from __future__ import annotations

from typing import Literal, NamedTuple

from dpdoctor.analysis.batch import torch_chunks
from dpdoctor.analysis.error_messages import is_device_error, sizes_named
from dpdoctor.record.basics import Shape
from dpdoctor.strategies.dp.inspected import Inspected, is_square
from dpdoctor.strategies.dp.record import Result, SequenceLayer, SplitTensor, WholeArgument

_SHAPE_ERRORS = ("RuntimeError", "ValueError", "AssertionError", "IndexError")


class Cut(NamedTuple):
    tensor: SplitTensor
    kind: Literal["scalar", "state", "pairwise", "other"]
    # Another argument, some of whose rows no replica got.
    victim: SplitTensor | None = None


class Unsplit(NamedTuple):
    argument: WholeArgument
    # For an object: the array inside it that is the batch.
    member: str | None = None
    shape: Shape | None = None


def starved_replica(each: Inspected) -> Literal["none", "one"] | None:
    """How many samples the replica had, where having so few is what made the pass fail."""
    crash, chunks = each.crash, each.chunks
    others = [tensor for tensor in each.scattered if each.rows(tensor) != sum(chunks)]
    if crash is None or not chunks or not all(_is_one_for_each_gpu(each, tensor) for tensor in others):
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
    ranks = ([len(shape.sizes) for shape in result.shapes if shape] for result in each.seen.results)
    loses_a_dimension = crash.phase == "gather" and any(found and found[-1] < found[0] for found in ranks)
    return "one" if crash.replicas == alone or loses_a_dimension else None


def cut_along_time(each: Inspected) -> tuple[SplitTensor, SequenceLayer] | None:
    """A layer whose time axis has a replica's share of the rows, while its batch axis has what nobody split."""
    layers, dim = each.seen.sequence_layers, each.seen.dim
    tensors = each.scattered
    if not layers or dim not in (0, 1) or any(layer.batch == t.chunks[0] for layer in layers for t in tensors):
        return None
    layer = layers[0]
    for tensor in tensors:
        share = tensor.chunks[0]
        if len(tensor.shape.sizes) < 2 or share == each.rows(tensor) or layer.batch != tensor.shape.sizes[1 - dim]:
            continue
        # A layer may run over a shortened sequence, but a true batch is a whole number of shares.
        if layer.steps == share or (layer.steps < share and layer.batch % share and tensor is each.batch):
            return tensor, layer
    return None


def joined_along_time(each: Inspected) -> Result | None:
    """The main output has its batch second, and the script then failed over the size of the batch."""
    error, chunks, calls = each.trace.error, each.chunks, each.trace.calls
    if error is None or each.seen.failure or not each.seen.results or not calls or calls[-1].id != each.seen.call:
        return None
    result = each.seen.results[0]
    shapes = [shape.sizes for shape in result.shapes if shape and len(shape.sizes) == 3]
    if each.seen.dim != 0 or len(chunks) < 2 or [sizes[1] for sizes in shapes] != chunks or shapes[0][0] == chunks[0]:
        return None
    named = sizes_named(error.message)
    is_about_the_batch = "must be of size batch_size" in error.message or {sum(chunks), chunks[0]} <= set(named)
    return result if error.type in _SHAPE_ERRORS and is_about_the_batch else None


def cut_tensor(each: Inspected) -> Cut | None:
    crash, batch = each.crash, each.batch
    if crash is not None and crash.phase == "scatter":
        scalar = next((tensor for tensor in each.seen.tensors if not tensor.shape.sizes), None)
        return Cut(scalar, "scalar") if scalar and "dimension" in crash.message else None
    if batch is None or cut_along_time(each) or _list_of_samples(each):
        return None
    tensors = each.scattered
    fewest = min(tensors, key=lambda tensor: len(torch_chunks(each.rows(tensor), each.seen.gpus or 1)))
    for tensor in tensors:
        if sum(tensor.chunks) < each.rows(tensor) and (tensor is batch or not _is_one_for_each_gpu(each, tensor)):
            return Cut(fewest, _kind(each, fewest), tensor) if fewest is not tensor else None
    for tensor in tensors:
        is_changed = tensor.chunks[0] < each.rows(tensor)
        if (is_changed and _is_surely_no_batch(each, tensor)) or _explains_crash(each, tensor):
            return Cut(tensor, _kind(each, tensor))
    return None


def _is_one_for_each_gpu(each: Inspected, tensor: SplitTensor) -> bool:
    """Stacked once for each GPU, so that every piece is the whole thing."""
    return each.rows(tensor) == each.seen.gpus or each.rows(tensor) in [
        each.seen.gpus * size for other in each.seen.tensors for size in other.shape.sizes[1:]
    ]


def _kind(each: Inspected, tensor: SplitTensor) -> Literal["state", "pairwise", "other"]:
    sizes, batch = tensor.shape.sizes, each.batch
    if is_square(tensor):
        return "pairwise"
    is_state = batch and each.seen.dim == 0 and len(sizes) == 3 and sizes[0] != sizes[1] == each.rows(batch)
    return "state" if is_state else "other"


def _is_surely_no_batch(each: Inspected, tensor: SplitTensor) -> bool:
    """Another size than the batch's proves nothing: it may be a second batch."""
    batch = each.batch
    if batch is None or each.rows(tensor) == each.rows(batch):
        return False
    if _kind(each, tensor) == "pairwise":
        alike = (tensor.shape.sizes[1:], tensor.shape.dtype) == (batch.shape.sizes[1:], batch.shape.dtype)
        return not alike and each.rows(tensor) in batch.shape.sizes
    return tensor.reused and not batch.reused and each.rows(tensor) % len(tensor.chunks) != 0


def _explains_crash(each: Inspected, tensor: SplitTensor) -> bool:
    crash, batch = each.crash, each.batch
    if crash is None or batch is None or crash.phase != "apply" or crash.type not in _SHAPE_ERRORS:
        return False
    kind, rows, named = _kind(each, tensor), each.rows(tensor), sizes_named(crash.message)
    if is_device_error(crash.message) or (tensor is batch and len(each.seen.tensors) == 1):
        return False
    if not crash.replicas:
        # Torch found that the arguments came in different numbers of pieces.
        return len(tensor.chunks) < len(batch.chunks)
    if kind == "state":
        return rows in named and batch.chunks[0] in named
    if rows == each.rows(batch) and (kind != "pairwise" or named.count(tensor.chunks[0]) + named.count(rows) < 3):
        return False
    # Small numbers turn up in any message, so it must show the piece, or compare nothing else.
    piece = each.piece(tensor)
    runs = {tuple(named[start : start + len(piece)]) for start in range(len(named))}
    if kind == "other" and runs.isdisjoint({piece, piece[::-1]}) and not set(named) <= {rows, *tensor.chunks}:
        return False
    return tensor.chunks[0] < rows and rows in named and not set(tensor.chunks).isdisjoint(named)


def unsplit_argument(each: Inspected) -> Unsplit | None:
    if each.seen.replicas < 2:
        return None
    for argument in each.seen.whole:
        if argument.length is not None and _list_went_wrong(each, argument):
            return Unsplit(argument)
        for member, shape in argument.arrays.items():
            if _array_went_wrong(each, shape.sizes[min(each.seen.dim, len(shape.sizes) - 1)]):
                return Unsplit(argument, member, shape)
    return None


def _list_of_samples(each: Inspected) -> bool:
    found = unsplit_argument(each)
    return found is not None and any(tensor.path.startswith(f"{found.argument.path}[") for tensor in each.seen.tensors)


def _list_went_wrong(each: Inspected, argument: WholeArgument) -> bool:
    length = argument.length or 0
    inside = [tensor for tensor in each.seen.tensors if tensor.path.startswith(f"{argument.path}[")]
    outside = [tensor for tensor in each.scattered if tensor not in inside]
    batch = next((tensor for tensor in outside if each.rows(tensor) == length), None)
    if batch is not None:
        return argument.read_from_start or _all_return(each, length, batch) or _crash_compares(each, length, batch)
    if outside and len(inside) < length:
        return False
    # The list is all there is. A tuple of tensors is as likely to be the parts of one batch.
    return argument.type == "list" and _all_return(each, length, inside[0] if inside else None)


def _array_went_wrong(each: Inspected, rows: int) -> bool:
    crash, batch = each.crash, each.batch
    if batch is not None and each.rows(batch) != rows:
        return False
    if crash is not None and crash.phase == "apply" and is_device_error(crash.message):
        # Scatter would have moved it. An attribute of the module's is the likelier cause where there is one.
        return crash.stray is None or crash.stray.kind == "module"
    if batch is not None:
        return _all_return(each, rows, batch) or _crash_compares(each, rows, batch)
    return rows > 1 and (_all_return(each, rows, None) or _all_return_a_loss(each))


def _all_return(each: Inspected, rows: int, batch: SplitTensor | None) -> bool:
    """Every replica gave results for the whole batch, and none for its share."""
    sizes = [
        {shape.sizes[each.seen.dim] if shape and len(shape.sizes) > each.seen.dim else None for shape in result.shapes}
        for result in each.seen.results
    ]
    return {rows} in sizes and (batch is None or set(batch.chunks) not in sizes)


def _all_return_a_loss(each: Inspected) -> bool:
    shapes = [shape for result in each.seen.results for shape in result.shapes]
    return bool(shapes) and all(shape is not None and shape.sizes in ((), (1,)) for shape in shapes)


def _crash_compares(each: Inspected, rows: int, batch: SplitTensor) -> bool:
    crash = each.crash
    if crash is None or crash.phase != "apply" or crash.type not in _SHAPE_ERRORS or is_device_error(crash.message):
        return False
    named = sizes_named(crash.message)
    return rows in named and batch.chunks[0] in named and rows not in batch.shape.sizes[1:]
