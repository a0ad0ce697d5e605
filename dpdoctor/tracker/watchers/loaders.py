"""Records how each DataLoader was built, and each fetch from one."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Sized
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpdoctor.backends.tensors import first_shapes
from dpdoctor.compat import frames
from dpdoctor.compat.patch import wrap
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import Loader
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.stack.bytecode import current_instruction
from dpdoctor.tracker.watchers.base import Watcher, after_init
from dpdoctor.tracker.watchers.short_epochs import CutShort

_MAX_LOADERS = 32
# The functions in which Lightning and Accelerate build the user's loader again, to give each rank its share.
_REBUILDERS = ("setup_data", "setup_dataloaders", "prepare_data_loader")


@dataclass(eq=False)
class Epoch:
    """One iteration over a loader."""

    loader: Loader
    sampler: str
    # What a shuffling DistributedSampler draws its order from.
    seed: int | None
    # None for a stream.
    batches: int | None
    # The loader's place in the record, from the first fetch on.
    place: int | None = None


def length_of(iterator: Any) -> int | None:
    """Return how many batches the iterator gives in all, if it says."""
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(iterator._index_sampler)
    return None


def _is_being_rebuilt() -> bool:
    return any(frame.f_code.co_name in _REBUILDERS for frame in frames.library_frames())


class Loaders(Watcher):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # Told of each batch that the training loop's thread gets.
        self.listeners: list[Callable[[Epoch, Any], None]] = []
        # And of each epoch that has no more.
        self.end_listeners: list[Callable[[Epoch], None]] = []
        self.latest: int | None = None
        # By id: a subclass may have no hash.
        self._built_at: dict[int, Site | None] = {}
        # The id of the data set of each loader that is not such a copy.
        self._originals: dict[int, int] = {}
        self._epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()

    def built(self, loader: DataLoader[Any]) -> None:
        site = frames.user_site()
        if _is_being_rebuilt():
            sites = {self._built_at.get(key) for key, data in [*self._originals.items()] if data == id(loader.dataset)}
            site = sites.pop() if len(sites) == 1 else site
        else:
            self._originals[id(loader)] = id(loader.dataset)
            weakref.finalize(loader, self._originals.pop, id(loader), None)
        self._built_at[id(loader)] = site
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
        self._epochs[iterator] = Epoch(record, type(sampler).__name__, seed, length_of(iterator))

    def fetching(self, iterator: Any) -> None:
        self._session.note_lines()
        frame = frames.user_frame()
        is_a_for_loop = frame is not None and current_instruction(frame) == "FOR_ITER"
        self._session.check_step_boundary(iterator if is_a_for_loop else None)
        self._session.note_fetch()

    def note_shapes(self, batch: Any) -> None:
        self._session.note_batch(batch)
        if not self._session.light:
            self._session.span.batch = first_shapes(batch)

    def waited(self, seconds: float) -> None:
        self._session.note_fetch()
        self._session.backend.waited(seconds)
        self._session.afterwards("other")

    def fetched(self, iterator: Any, site: Site | None, batch: Any) -> None:
        epoch = self._epochs.get(iterator)
        if epoch is None:
            return
        if epoch.place is None or epoch.loader.site != site:
            epoch.loader = replace(epoch.loader, site=site)
            epoch.place = self._place_of(epoch.loader)
        self.latest = epoch.place
        for listen in self.listeners:
            listen(epoch, batch)

    def ran_out(self, iterator: Any, end: StopIteration) -> None:
        self._session.note_batch(None)
        self._session.step_detector.loader_ran_out(iterator)
        for listen in self.end_listeners if iterator in self._epochs else ():
            listen(self._epochs[iterator])
        if isinstance(end, CutShort):
            return
        epoch, finished = self._epochs.get(iterator), self._session.trace.observations.finished_loaders
        if epoch is not None and epoch.place is not None and epoch.place not in finished:
            finished.append(epoch.place)

    def _place_of(self, loader: Loader) -> int | None:
        known = self._session.trace.loaders
        if loader not in known and len(known) < _MAX_LOADERS:
            known.append(loader)
        return known.index(loader) if loader in known else None


def watch(session: Session) -> Loaders:
    loaders = Loaders(session)
    # For the line that a change to the loader's options belongs on.
    wrap(DataLoader, "__init__")(after_init(loaders.built))

    # Not the iterator's constructor: persistent workers keep one iterator for every epoch.
    @wrap(DataLoader, "__iter__")
    def begin(original: Any, loader: DataLoader[Any]) -> Any:
        iterator = original(loader)
        loaders.began(iterator, loader)
        return iterator

    # A fetch is a phase, and the surest sign that a step begins.
    @wrap(_BaseDataLoaderIter, "__next__")
    def fetch(original: Any, iterator: Any) -> Any:
        # A prefetching thread's waits are not the training loop's.
        if not session.active or threading.get_ident() != session.driver_thread or session.within("data"):
            return original(iterator)
        loaders.fetching(iterator)
        with session.phase("data") as activity:
            started = time.perf_counter()
            try:
                batch = original(iterator)
                loaders.note_shapes(batch)
            except StopIteration as end:
                loaders.ran_out(iterator, end)
                raise
            finally:
                loaders.waited(time.perf_counter() - started)
        loaders.fetched(iterator, activity.site, batch)
        return batch

    return loaders
