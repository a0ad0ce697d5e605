"""Ends every DataLoader's epoch early, where the user asks for that."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpdoctor.compat.patch import wrap
from dpdoctor.record.observations import Observations


class CutShort(StopIteration):
    """The loader has more batches, but the user asked for no more."""


def _has_more(iterator: Any, batches: int) -> bool:
    # A stream's sampler has no length.
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(iterator._index_sampler) > batches
    return True


def install(batches: int, observations: Observations) -> None:
    """End each epoch after `batches`. Lengths shrink too, so that a schedule computed from one still fits."""

    def length(original: Any, loader: Any) -> int:
        whole = int(original(loader))
        if whole > batches:
            observations.shortened = observations.shortened or "length"
        return min(whole, batches)

    # A progress bar or a schedule may ask either.
    wrap(DataLoader, "__len__")(length)
    wrap(_BaseDataLoaderIter, "__len__")(length)

    # Every batch passes through here, with workers or without.
    @wrap(_BaseDataLoaderIter, "__next__")
    def fetch(original: Any, iterator: Any) -> Any:
        if iterator._num_yielded >= batches:
            if _has_more(iterator, batches):
                observations.shortened = "epoch"
            raise CutShort
        return original(iterator)
