"""Tells the blocks that grow with the batch from those that do not, to replay a run with other chunks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import pandas as pd

from dpdoctor.analysis.batch import rows_of
from dpdoctor.analysis.timeline import NEVER, Blocks, Change, joined, scaled
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.trace import Trace, Transfer


def is_lasting_workspace(blocks: Blocks) -> pd.Series[bool]:
    return (blocks["category"] == "workspace") & (blocks["died"] == NEVER)


def per_batch(blocks: Blocks) -> pd.Series[bool]:
    """Select the blocks that hold all the rows, wherever the chunks go."""
    whole = blocks["category"].isin(["gathered-output", "loss"])
    whole |= (blocks["category"] == "input") & (blocks["phase"] != "scatter")
    whole |= (blocks["category"] == "activation") & (blocks["phase"] == "forward")
    return whole & (blocks["step"] > 0)


def per_chunk(blocks: Blocks, trace: Trace) -> pd.Series[bool]:
    """Select the blocks that hold the rows of their own GPU's chunk."""
    kinds = blocks["category"].isin(["activation", "backward-temporary", "input", "workspace"])
    return kinds & (blocks["step"] > 0) & ~(per_batch(blocks) | is_lasting_workspace(blocks) | _weights(blocks, trace))


def _weights(blocks: Blocks, trace: Trace) -> pd.Series[bool]:
    """Select the copies of weights that a forward pass makes: autocast's, and an RNN's flat one."""
    layers = [layer for wrapper in trace.wrappers for layer in wrapper.layers]
    sizes = Counter(layer.parameter_bytes for layer in layers if layer.type in ("RNN", "LSTM", "GRU"))
    if any(layer.precision == "half" for layer in layers):
        sizes.update((blocks.loc[blocks["category"] == "parameter", "requested"] // 2).tolist())
    place = blocks.groupby(["process", "device", "call", "phase", "requested"]).cumcount()
    return (blocks["phase"] == "apply") & (place < blocks["requested"].map(dict(sizes)).fillna(0))


def with_chunks(usage: Usage, batch: Transfer, chunks: Mapping[int, int]) -> Change:
    """Return the change that gives each GPU these rows of `batch`. One that had none copies the last busy one."""
    last = list(batch.chunks)[-1]

    def change(blocks: Blocks) -> Blocks:
        whole, chunked = usage.rows(blocks) & per_batch(blocks), per_chunk(blocks, usage.trace)
        parts = [scaled(blocks, whole, sum(chunks.values()) / rows_of(batch))[whole | ~usage.rows(blocks)]]
        for device in {*chunks, *blocks.loc[usage.rows(blocks), "device"]}:
            model = device if device in batch.chunks or device not in chunks else last
            factor = chunks.get(device, 0) / batch.chunks[model] if model in batch.chunks else 1.0
            parts.append(scaled(blocks, chunked, factor)[usage.rows(blocks, model) & ~whole].assign(device=device))
        return joined(*parts)

    return change
