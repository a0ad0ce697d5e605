"""Gives a rank its share of each of a DataLoader's batches, whatever the sampler and the collate function."""

from __future__ import annotations

from typing import Any, TypeVar

from torch.utils.data._utils import fetch

from dpdoctor.compat.patch import wrap

T = TypeVar("T")


def share(batch: list[T], rank: int, ranks: int) -> list[T]:
    """Return the chunk that DataParallel would give that GPU. A rank with none repeats a sample, or all would hang."""
    size = -(-len(batch) // ranks)
    return batch[rank * size : (rank + 1) * size] or batch[-1:]


def install(rank: int, ranks: int) -> None:
    # Every sampler's indices pass through here, in a worker too.
    @wrap(fetch._MapDatasetFetcher, "fetch")
    def fetch_share(original: Any, fetcher: Any, indices: Any) -> Any:
        is_batch = fetcher.auto_collation or isinstance(indices, list)
        return original(fetcher, share(list(indices), rank, ranks) if is_batch else indices)

    # A stream has no indices, so each rank reads the whole batch and collates its part.
    @wrap(fetch._IterableDatasetFetcher, "__init__")
    def collate_share(original: Any, fetcher: Any, /, *args: Any, **kwargs: Any) -> None:
        original(fetcher, *args, **kwargs)
        if fetcher.auto_collation:
            collate = fetcher.collate_fn
            fetcher.collate_fn = lambda samples: collate(share(samples, rank, ranks))
