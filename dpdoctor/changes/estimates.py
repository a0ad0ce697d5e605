"""Estimates each change's effect on a run's blocks. It needs only the record, and no LibCST."""

from __future__ import annotations

import pandas as pd

from dpdoctor.analysis.timeline import Blocks, Change, scaled
from dpdoctor.record.run import Run

# Norms, softmax and the residual stream stay in float32, and each layer keeps a cast of its input.
_HALF_PRECISION_SHARE = 0.6
_OF_THE_BATCH = ("activation", "backward-temporary", "loss", "gathered-output", "workspace")


def in_half_precision(run: Run) -> Change:
    return lambda blocks: scaled(blocks, _of_the_batch(blocks), _HALF_PRECISION_SHARE)


def _of_the_batch(blocks: Blocks) -> pd.Series[bool]:
    return blocks["category"].isin(_OF_THE_BATCH) & (blocks["stage"] == "training")
