"""Estimates each change's effect on a run's blocks. It needs only the record, and no LibCST."""

from __future__ import annotations

import pandas as pd

from dpdoctor.analysis.timeline import Blocks, Change, scaled
from dpdoctor.record.run import Run

# Norms, softmax and the residual stream stay in float32, and each layer keeps a cast of its input.
_HALF_PRECISION_SHARE = 0.6
_COMPILED_SHARE = 0.75
_OF_THE_BATCH = ("activation", "backward-temporary", "loss", "gathered-output")


def in_half_precision(run: Run) -> Change:
    return lambda blocks: scaled(blocks, _in_training(blocks, "activation"), _HALF_PRECISION_SHARE)


def compiled(run: Run) -> Change:
    return lambda blocks: scaled(blocks, _in_training(blocks, *_OF_THE_BATCH), _COMPILED_SHARE)


def checkpointed(run: Run, freed: float = 0.8, largest: float = 0.1) -> Change:
    return lambda blocks: scaled(blocks, _in_training(blocks, "activation"), 1 - freed + largest)


def accumulated(run: Run, count: int) -> Change:
    return lambda blocks: scaled(blocks, _in_training(blocks, *_OF_THE_BATCH), 1 / count)


def _in_training(blocks: Blocks, *categories: str) -> pd.Series[bool]:
    return blocks["category"].isin(categories) & (blocks["stage"] == "training")
