"""Finds the tensors that `torch.load` put on a GPU."""

from __future__ import annotations

import pandas as pd

from dpdoctor.analysis.timeline import Blocks, Change
from dpdoctor.record.basics import Site


def loaded_at(blocks: Blocks, site: Site) -> pd.Series[bool]:
    """Select what is left of a checkpoint. Parameters and optimizer state have other categories, and are needed."""
    return (blocks["category"] == "checkpoint") & (blocks["file"] == site.file) & (blocks["line"] == site.line)


def loaded_to_host(site: Site) -> Change:
    return lambda blocks: blocks[~loaded_at(blocks, site)]
