"""Estimates each change's effect on a run's blocks. It needs only the record, and no LibCST.

The estimates compose in any order. docs/changes.md says how near they come to simulated runs.
"""

from __future__ import annotations

import pandas as pd

from dpdoctor.analysis.timeline import Blocks, Change, joined, scaled
from dpdoctor.record.run import Run

# Norms, softmax and the residual stream stay in float32, and each layer keeps a cast of its input.
_HALF_PRECISION_SHARE = 0.6
# Attention that is written out keeps the softmax in float32, and its cast as well.
_ATTENTION_SHARE = 1.5
_COMPILED_SHARE = 0.8
_OF_THE_BATCH = ("activation", "backward-temporary", "loss", "gathered-output")
_STEP = ["process", "device", "step"]


def has_bf16(run: Run) -> bool:
    return all(gpu.capability >= (8, 0) for trace in run.processes for gpu in trace.gpus)


def in_half_precision(run: Run) -> Change:
    """Return the change by which activations shrink, and the backward pass needs a cast of each weight."""
    weights = max((trace.trainable_bytes for trace in run.processes), default=0)
    attention = _sizes_of_attention(run)

    def change(blocks: Blocks) -> Blocks:
        kept = blocks[_kept_for_backward(blocks)]
        # Each cast lives about as long as its layer's activations.
        casts = kept.assign(size=weights / 2 / kept.groupby(_STEP)["size"].transform("count"), category="other")
        is_attention = _kept_for_backward(blocks) & blocks["requested"].isin(attention)
        blocks = scaled(blocks, _in_training(blocks, "activation") & ~is_attention, _HALF_PRECISION_SHARE)
        return joined(scaled(blocks, is_attention, _ATTENTION_SHARE), casts)

    return change


def compiled(run: Run) -> Change:
    """Return the change by which fused kernels keep fewer results."""
    return lambda blocks: scaled(blocks, _in_training(blocks, *_OF_THE_BATCH), _COMPILED_SHARE)


def checkpointed(run: Run, freed: float = 0.8, largest: float = 0.1) -> Change:
    """Return the change by which the first activations go, and come back one block at a time.

    `freed` and `largest` are the shares of all kept activations that the blocks hold, and that one of them does.
    """

    def change(blocks: Blocks) -> Blocks:
        kept = blocks[_kept_for_backward(blocks)].sort_values("born")
        sizes = kept.groupby(_STEP)["size"]
        gone = kept[sizes.cumsum() - kept["size"] / 2 <= freed * sizes.transform("sum")]
        again = gone.assign(size=gone["size"] * largest / freed, born=gone.groupby(_STEP)["died"].transform("min") - 1)
        return joined(blocks.drop(gone.index), again.assign(phase="backward"))

    return change


def accumulated(run: Run, count: int) -> Change:
    """Return the change by which all that grows with the batch shrinks, and gradients are there from the start."""
    # DataParallel sums its replicas' gradients apart, and then adds them to the earlier ones.
    is_replicated = any(span.phase == "reduce" for trace in run.processes for span in trace.spans)

    def change(blocks: Blocks) -> Blocks:
        starts = blocks[_in_training(blocks, "activation")].groupby(_STEP)["born"].min().rename("start")
        gradients = blocks[_in_training(blocks, "gradient")].merge(starts.reset_index(), on=_STEP)
        ends = gradients.groupby(_STEP)["born"].transform("max") + 1 if is_replicated else gradients["born"]
        # After a late `zero_grad`, the last step's gradients were there already.
        freed = blocks[blocks["category"] == "gradient"].assign(step=lambda old: old["step"] + 1)
        deaths = freed.groupby(_STEP)["died"].min().rename("until").reset_index()
        until = gradients.merge(deaths, on=_STEP, how="left")["until"].fillna(0)
        born = gradients["start"].where(until < gradients["start"], until.clip(upper=gradients["born"]))
        earlier = gradients.assign(born=born, died=ends).drop(columns="start")
        return joined(scaled(blocks, _in_training(blocks, *_OF_THE_BATCH), 1 / count), earlier)

    return change


def with_fewer_rows(count: int) -> Change:
    """Return the change by which each GPU trains on one of `count` parts of its rows."""
    return lambda blocks: scaled(blocks, _in_training(blocks, *_OF_THE_BATCH), 1 / count)


def _sizes_of_attention(run: Run) -> set[int]:
    """Return the bytes of attention's weights: square matrices by head, which a batched product made."""
    squares: dict[int, set[int]] = {3: set(), 4: set()}
    for block in (block for trace in run.processes for block in trace.blocks):
        if block.shape and len(sizes := block.shape.sizes) in squares and sizes[-1] == sizes[-2]:
            squares[len(sizes)].add(block.requested)
    return squares[3] & squares[4]


def _in_training(blocks: Blocks, *categories: str) -> pd.Series[bool]:
    return blocks["category"].isin(categories) & (blocks["stage"] == "training")


def _kept_for_backward(blocks: Blocks) -> pd.Series[bool]:
    """Select the activations that outlive their forward pass."""
    made = blocks[_in_training(blocks, "activation") & (blocks["phase"] != "backward")]
    is_kept = made["died"] > made.groupby([*_STEP, "call"])["born"].transform("max")
    return is_kept.reindex(blocks.index, fill_value=False)
