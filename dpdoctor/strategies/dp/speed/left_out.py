"""Which layers could be left out of a wrapper, and what a step would be without them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dpdoctor.analysis.layers import frozen_bytes, weight_bytes
from dpdoctor.analysis.timeline import Blocks, Change, freed_by, scaled
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.trace import Layer
from dpdoctor.record.work import Work
from dpdoctor.strategies.dp.memory.chunks import is_lasting_workspace
from dpdoctor.strategies.dp.speed.step import Step
from dpdoctor.units import MIB

_MIN_BYTES = 8 * MIB
# The rest must do this many times more arithmetic for each byte of weights, or it is no better worth splitting.
_MIN_CONTRAST = 8


def running_layers(usage: Usage) -> list[Layer]:
    """In the order in which they ran. A module that holds others ends after them, so it has no place."""
    layers = usage.wrapper.layers
    holders = {""} | {path for layer in layers for path in layer.called_within if path != layer.path}
    return sorted((x for x in layers if x.calls and x.path not in holders), key=lambda layer: layer.order or 0)


def candidates(usage: Usage) -> Iterator[list[Layer]]:
    """Only the ends of a model can be left out: Linear layers at the tail, and Embeddings, which start from ids."""
    layers = running_layers(usage)
    groups = []
    for start in range(len(layers) - 1, 0, -1):
        if layers[start].type == "Linear":
            groups.append(layers[start:])
        elif layers[start].parameter_bytes > MIB or layers[start].convolutions or layers[start].cells:
            break
    tables = [layer for layer in layers if layer.type.startswith("Embedding")]
    if weight_bytes(tables) > weight_bytes(usage.wrapper.layers) / 2 and not _scores_every_row(usage, tables):
        groups.append(tables)
    return (group for group in groups if _stands_apart(group, rest_of(layers, group)))


def rest_of(layers: Sequence[Layer], group: Sequence[Layer]) -> list[Layer]:
    paths = {layer.path for layer in group}
    return [layer for layer in layers if layer.path not in paths]


def _stands_apart(group: Sequence[Layer], rest: Sequence[Layer]) -> bool:
    size = weight_bytes(group)
    if size < _MIN_BYTES or not rest or any(layer.tied for layer in group):
        return False
    # Frozen weights have a rule of their own. Large activations would pile up on one GPU, which is a fault too.
    if frozen_bytes(group) > size / 2 or sum(layer.output_bytes for layer in group) > size / 2:
        return False
    ours, theirs = (sum(layer.flops for layer in part) / max(weight_bytes(part), 1) for part in (group, rest))
    return theirs >= _MIN_CONTRAST * ours


def _scores_every_row(usage: Usage, tables: Sequence[Layer]) -> bool:
    """A table that also serves as the output layer, through `F.linear`, makes a score for each of its rows."""
    call, table = usage.typical, max(tables, key=lambda layer: layer.parameter_bytes)
    if len(table.weight_shape) != 2 or not call.inputs:
        return False
    rows, chunk = table.weight_shape[0], call.inputs[0].chunks.get(usage.source_device, 1)
    made = (block for block in usage.trace.blocks if block.call == call.id and block.phase == "apply")
    return any(block.role is None and block.requested % (2 * rows * chunk) == 0 for block in made)


def without(step: Step, usage: Usage, group: Sequence[Layer]) -> Step:
    """Return the step with these layers run on one GPU. What passes between them and the rest crosses the link."""
    calls = step.calls_of(usage)
    if group[0].type == "Linear":
        # A smaller gather is no credit to this fix: computing the loss inside the wrapper brings the same.
        call = next((call for other, call in step.calls if other is usage), usage.typical)
        edge = max(0, group[0].input_bytes - sum(output.bytes for output in call.outputs))
    else:
        edge = sum(layer.output_bytes for layer in group)
    added = step.links.peer_copy(calls * 2 * edge * (1 - 1 / usage.replicas))
    added += Work(arithmetic=calls * saved_by_splitting(step, usage, group))
    size = calls * weight_bytes(group)
    return step.moving_less("replicate", size).moving_less("reduce", size).followed_by(added)


def saved_by_splitting(step: Step, usage: Usage, group: Sequence[Layer]) -> float:
    """Return the kernel time that the other GPUs take off these layers in a call, forward and backward."""
    whole, split = (
        sum(step.costs.op(layer.flops / gpus, layer.parameter_bytes, layer.precision).gpu_seconds for layer in group)
        for gpus in (1, usage.replicas)
    )
    # Backward does twice the forward pass's arithmetic.
    return 3 * (whole - split)


def on_one_gpu(usage: Usage, group: Sequence[Layer]) -> Change:
    """What leaving them out does to memory."""
    kept = 1 - weight_bytes(group) / weight_bytes(usage.wrapper.layers)
    calls = [call.id for call in usage.calls]
    multiplies = any(len(layer.weight_shape) == 2 for layer in rest_of(usage.wrapper.layers, group))

    def change(blocks: Blocks) -> Blocks:
        mine, on_source = usage.rows(blocks), usage.rows(blocks, usage.source_device)
        blocks = scaled(blocks, mine & (blocks["phase"] == "replicate") & blocks["call"].isin(calls), kept)
        sized = sum(blocks["requested"].between(0.9 * x.parameter_bytes, x.parameter_bytes) for x in group) > 0
        weights = mine & (blocks["category"] == "replica-gradient") & sized
        # On the source device the gradient is made once and becomes `.grad`. Before, it lay beside the reduced one.
        for span in (span for span in usage.trace.spans if span.phase == "reduce"):
            blocks = freed_by(blocks, weights & on_source & (blocks["born"] < span.start), span.start)
        # With no matrix product left to them, the other GPUs need no cuBLAS workspace either.
        lasting = mine & is_lasting_workspace(blocks)
        return blocks[on_source | ~(weights if multiplies else weights | lasting)]

    return change
