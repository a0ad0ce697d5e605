"""Estimates what one rank of DDP would hold under FSDP2."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from dpdoctor.analysis.memory.optimizers import is_optimizers
from dpdoctor.analysis.timeline import Blocks, Change, joined, scaled
from dpdoctor.record.trace import Layer

# Two blocks are gathered at a time, and a third's gradients are on their way out.
_BLOCKS_AT_ONCE = 4
_OUTERMOST_ITEM = re.compile(r"(.*?\.)??\d+(?=\.|$)")


def as_fsdp(layers: Sequence[Layer], ranks: int) -> Change:
    """Return the change from the blocks that `as_ddp` gives for one rank. The shards of its buckets are gradients."""
    units: Counter[str] = Counter()
    for layer in layers:
        item = _OUTERMOST_ITEM.match(layer.path)
        units[item[0] if item else ""] += layer.parameter_bytes
    root = units.pop("", 0)
    gathered = 2 * root + _BLOCKS_AT_ONCE * max(units.values(), default=0)

    def change(blocks: Blocks) -> Blocks:
        is_state = blocks["category"].isin(["parameter", "ddp-bucket"]) | is_optimizers(blocks)
        passes = blocks[blocks["phase"].isin(["apply", "backward"]) & (blocks["category"] != "parameter")]
        ticks = passes.groupby("step")["born"]
        whole = passes.groupby("step").head(1).assign(size=float(gathered), category="gathered-parameter")
        whole = whole.assign(born=whole["step"].map(ticks.min()), died=whole["step"].map(ticks.max()) + 1)
        return joined(scaled(blocks, is_state, 1 / ranks), whole)

    return change
