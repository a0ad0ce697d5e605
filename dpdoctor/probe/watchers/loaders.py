"""DataLoaders: how they were built, and each fetch from one."""

from __future__ import annotations

import dis
import threading
import time
import weakref
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpdoctor.hooks import frames
from dpdoctor.hooks.patch import wrap
from dpdoctor.probe.session import Session
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import Loader

_MOST_LOADERS = 32


@dataclass(eq=False)
class Epoch:
    """One iteration over a loader."""

    loader: Loader
    sampler: str
    # What a shuffling DistributedSampler draws its order from.
    seed: int | None
    # The loader's place in the record, from the first fetch on.
    place: int | None = None


class Loaders:
    def __init__(self, session: Session) -> None:
        self._session = session
        # Told of each batch that the training loop's thread gets.
        self.listeners: list[Callable[[Epoch, Any], None]] = []
        self.latest: int | None = None
        # By id: a subclass may have no hash.
        self._built_at: dict[int, Site | None] = {}
        self._epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()

    def built(self, loader: DataLoader[Any]) -> None:
        self._built_at[id(loader)] = frames.user_site()
        weakref.finalize(loader, self._built_at.pop, id(loader), None)

    def began(self, iterator: Any, loader: DataLoader[Any]) -> None:
        record = Loader(None, self._built_at.get(id(loader)), loader.num_workers, loader.pin_memory, None, None, False)
        batches, sampler = loader.batch_sampler, loader.sampler
        if type(batches) is BatchSampler:
            sampler, record.batch_size, record.drop_last = batches.sampler, batches.batch_size, batches.drop_last
            if not isinstance(loader.dataset, IterableDataset) and isinstance(sampler, Sized):
                record.samples = len(sampler)
        seed = None
        if isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__:
            seed = sampler.seed + sampler.epoch if sampler.shuffle else None
        self._epochs[iterator] = Epoch(record, type(sampler).__name__, seed)

    def fetched(self, iterator: Any, site: Site | None, batch: Any) -> None:
        epoch = self._epochs.get(iterator)
        if epoch is None:
            return
        if epoch.place is None or epoch.loader.site != site:
            epoch.loader = Loader(**{**vars(epoch.loader), "site": site})
            epoch.place = self._place_of(epoch.loader)
        self.latest = epoch.place
        for listen in self.listeners:
            listen(epoch, batch)

    def ran_out(self, iterator: Any) -> None:
        epoch, finished = self._epochs.get(iterator), self._session.trace.observations.finished_loaders
        if epoch is not None and epoch.place is not None and epoch.place not in finished:
            finished.append(epoch.place)

    def _place_of(self, loader: Loader) -> int | None:
        known = self._session.trace.loaders
        if loader not in known and len(known) < _MOST_LOADERS:
            known.append(loader)
        return known.index(loader) if loader in known else None


class _CutShort(StopIteration):
    """The loader has more batches, but the user asked for no more."""


def watch(session: Session) -> Loaders:
    loaders = Loaders(session)
    built, began = session.shielded(loaders.built), session.shielded(loaders.began)
    fetched, ran_out = session.shielded(loaders.fetched), session.shielded(loaders.ran_out)
    if session.settings.shorten is not None:
        _shorten(session.settings.shorten)

    @wrap(DataLoader, "__init__")
    def build(original: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        built(loader)

    # Not the iterator's constructor: persistent workers keep one iterator for every epoch.
    @wrap(DataLoader, "__iter__")
    def begin(original: Any, loader: DataLoader[Any]) -> Any:
        iterator = original(loader)
        began(iterator, loader)
        return iterator

    @wrap(_BaseDataLoaderIter, "__next__")
    def fetch(original: Any, iterator: Any) -> Any:
        # A prefetching thread's waits are not the training loop's.
        if not session.active or threading.get_ident() != session.driver_thread or session.within("data"):
            return original(iterator)
        session.shielded(session.reach_point)(iterator if _fetched_by_for_statement() else None)
        with session.phase("data") as activity:
            started = time.perf_counter()
            try:
                batch = original(iterator)
            except StopIteration as end:
                session.turns.loader_ran_out(iterator)
                if not isinstance(end, _CutShort):
                    ran_out(iterator)
                raise
            finally:
                session.backend.waited(time.perf_counter() - started)
                session.afterwards("other")
        fetched(iterator, activity.site, batch)
        return batch

    return loaders


def _shorten(batches: int) -> None:
    def length(original: Any, loader: Any) -> int:
        return min(int(original(loader)), batches)

    wrap(DataLoader, "__len__")(length)
    wrap(_BaseDataLoaderIter, "__len__")(length)

    @wrap(_BaseDataLoaderIter, "__next__")
    def fetch(original: Any, iterator: Any) -> Any:
        if iterator._num_yielded >= batches:
            raise _CutShort
        return original(iterator)


def _fetched_by_for_statement() -> bool:
    frame = frames.user_frame()
    if frame is None:
        return False
    code, place = frame.f_code.co_code, frame.f_lasti
    # While a hot loop runs a generator, Python 3.12 points past the instruction, at its cache.
    while place > 0 and dis.opname[code[place]] == "CACHE":
        place -= 2
    return dis.opname[code[place]] == "FOR_ITER"
