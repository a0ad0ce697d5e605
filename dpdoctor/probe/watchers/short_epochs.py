"""Ends every DataLoader's epoch early, where the user asks for that."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpdoctor.hooks.patch import wrap


class CutShort(StopIteration):
    """The loader has more batches, but the user asked for no more."""


def install(batches: int) -> None:
    """Lengths shrink too, so that a schedule or an average worked out from one still fits the epoch."""

    def length(original: Any, loader: Any) -> int:
        return min(int(original(loader)), batches)

    wrap(DataLoader, "__len__")(length)
    wrap(_BaseDataLoaderIter, "__len__")(length)

    @wrap(_BaseDataLoaderIter, "__next__")
    def fetch(original: Any, iterator: Any) -> Any:
        if iterator._num_yielded >= batches:
            raise CutShort
        return original(iterator)
