"""Which layers could be left out of a wrapper, and what a step would be without them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dpdoctor.analysis.batch import shares
from dpdoctor.analysis.layers import frozen_bytes, weight_bytes
from dpdoctor.analysis.timeline import Blocks, Change, freed_by, scaled
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.trace import Layer
from dpdoctor.strategies.dp.memory.chunks import is_lasting_workspace
from dpdoctor.strategies.dp.speed.workload import Pass, Workload
from dpdoctor.units import MIB

_LEAST_BYTES = 8 * MIB
# The rest must do this many times more arithmetic for each byte of weights, or it is no better worth splitting.
_LEAST_CONTRAST = 8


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
    if size < _LEAST_BYTES or not rest or any(layer.tied for layer in group):
        return False
    # Frozen weights have a rule of their own. Large activations would pile up on one GPU, which is a fault too.
    if frozen_bytes(group) > size / 2 or sum(layer.output_bytes for layer in group) > size / 2:
        return False
    ours, theirs = (sum(layer.flops for layer in part) / max(weight_bytes(part), 1) for part in (group, rest))
    return theirs >= _LEAST_CONTRAST * ours


def _scores_every_row(usage: Usage, tables: Sequence[Layer]) -> bool:
    """A table that also serves as the output layer, through `F.linear`, makes a score for each of its rows."""
    call, table = usage.typical, max(tables, key=lambda layer: layer.parameter_bytes)
    if len(table.weight_shape) != 2 or not call.inputs:
        return False
    rows, chunk = table.weight_shape[0], call.inputs[0].chunks.get(usage.home, 1)
    made = (block for block in usage.trace.blocks if block.call == call.id and block.phase == "apply")
    return any(block.role is None and block.requested % (2 * rows * chunk) == 0 for block in made)


def without(work: Workload, usage: Usage, group: Sequence[Layer]) -> Workload:
    """They run on the whole batch on one GPU, and what passes between them and the rest crosses the link."""

    def change(one: Pass) -> Pass:
        crossing = 1 - (shares(one.call.inputs[0]).get(usage.home, 0) if one.call.inputs else 0)
        is_tail = group[0].type == "Linear"
        edge = crossing * (group[0].input_bytes if is_tail else looked_up)
        return replace(
            one,
            layers=rest_of(one.layers, group),
            # A smaller gather is no credit to this cure: computing the loss inside the wrapper brings the same.
            gathered_bytes=max(one.gathered_bytes, edge) if is_tail else one.gathered_bytes + edge,
        )

    looked_up = sum(layer.output_bytes for layer in group)
    calls = sum(one.usage is usage for one in work.passes)
    return replace(work.changed(change, usage), outside_layers=[*work.outside_layers, *list(group) * calls])


def on_one_gpu(usage: Usage, group: Sequence[Layer]) -> Change:
    """What leaving them out does to memory."""
    kept = 1 - weight_bytes(group) / weight_bytes(usage.wrapper.layers)
    calls = [call.id for call in usage.calls]
    multiplies = any(len(layer.weight_shape) == 2 for layer in rest_of(usage.wrapper.layers, group))

    def change(blocks: Blocks) -> Blocks:
        mine, at_home = usage.rows(blocks), usage.rows(blocks, usage.home)
        blocks = scaled(blocks, mine & (blocks["phase"] == "replicate") & blocks["call"].isin(calls), kept)
        sized = sum(blocks["requested"].between(0.9 * x.parameter_bytes, x.parameter_bytes) for x in group) > 0
        weights = mine & (blocks["category"] == "replica-gradient") & sized
        # At home the gradient is made once and becomes `.grad`, where before it lay beside the reduced one.
        for span in (span for span in usage.trace.spans if span.phase == "reduce"):
            blocks = freed_by(blocks, weights & at_home & (blocks["born"] < span.start), span.start)
        # With no matrix product left to them, the other GPUs need no cuBLAS workspace either.
        lasting = mine & is_lasting_workspace(blocks)
        return blocks[at_home | ~(weights if multiplies else weights | lasting)]

    return change
