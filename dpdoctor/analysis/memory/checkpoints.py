"""Tensors that `torch.load` put on a GPU."""

from __future__ import annotations

import pandas as pd

from dpdoctor.analysis.timeline import Blocks, Change
from dpdoctor.record.basics import Site


def loaded_at(blocks: Blocks, site: Site) -> pd.Series[bool]:
    """What became a parameter or an optimizer's state has that category, and is needed."""
    return (blocks["category"] == "checkpoint") & (blocks["file"] == site.file) & (blocks["line"] == site.line)


def loaded_to_host(site: Site) -> Change:
    return lambda blocks: blocks[~loaded_at(blocks, site)]
