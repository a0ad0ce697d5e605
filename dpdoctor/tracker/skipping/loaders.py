"""Skips the middle of a DataLoader's epoch. Its length stays true."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpdoctor.compat import frames
from dpdoctor.compat.patch import wrap
from dpdoctor.record.skipping import SkippedLoop
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.skipping import batches, growth
from dpdoctor.tracker.skipping.job import Epoch, Job
from dpdoctor.tracker.stack import source
from dpdoctor.tracker.watchers.base import Watcher
from dpdoctor.tracker.watchers.loaders import length_of


@dataclass
class _Iteration:
    epoch: Epoch
    sizes: list[int] = field(default_factory=list)
    # Once the middle has been skipped, these batches are all that is left.
    queue: list[Any] | None = None


class _Loaders(Watcher):
    def __init__(self, session: Session, job: Job) -> None:
        super().__init__(session)
        self._job = job
        self._iterations: weakref.WeakKeyDictionary[Any, _Iteration] = weakref.WeakKeyDictionary()
        self._searches = list(session.settings.searches)

    def began(self, iterator: Any) -> None:
        self._iterations.pop(iterator, None)

    def fetching(self, iterator: Any, fetch: Callable[[], Any]) -> BaseException | None:
        """Skip the middle if now is the time. Return any error that the script would have met there."""
        if iterator not in self._iterations:
            self._iterations[iterator] = _Iteration(self._job.begin(length := length_of(iterator)))
            source.note_loader(length)
        iteration = self._iterations[iterator]
        taken = self._job.before_fetch(iteration.epoch)
        return self._skip(iterator, iteration, taken, fetch) if taken else None

    def queue_of(self, iterator: Any) -> list[Any] | None:
        iteration = self._iterations.get(iterator)
        return iteration.queue if iteration else None

    def fetched(self, iterator: Any, batch: Any) -> None:
        if iteration := self._iterations.get(iterator):
            epoch = iteration.epoch
            epoch.fetches += 1
            if not epoch.is_decided and not (self._session.timed and epoch.trains):
                iteration.sizes.append(batches.size_of(batch))

    def ran_out(self, iterator: Any) -> None:
        iteration = self._iterations.pop(iterator, None)
        if iteration is not None and iteration.epoch.trains and iteration.queue is not None:
            self._job.skipped.latest = "training"

    def _skip(self, iterator: Any, iteration: _Iteration, taken: float, fetch: Callable[[], Any]) -> Any:
        epoch, session = iteration.epoch, self._session
        now = growth.take_sample(session, epoch.fetches)
        # Of two loaders that are read together, the longer never gets to its last batch.
        others = (found.epoch for found in self._iterations.values() if found.epoch.trains and epoch.trains)
        wants_last = taken >= (epoch.length or 0) and all(other.length == epoch.length for other in others)
        search = batches.Search(
            iteration.sizes, taken - epoch.fetches, self._searches.pop(0) if self._searches else None
        )
        try:
            with session.phase("data"):
                search.read(fetch)
                last = search.last_batch(iterator, fetch) if wants_last else []
        except Exception as error:
            return error
        largest = [] if search.largest is last else search.largest
        if self._job.is_rank:
            iteration.queue = (largest or search.other) + (last or search.other)
        else:
            is_usual = not search.sizes_vary and last and batches.size_of(last[0]) >= min(iteration.sizes)
            # What has been carried counts once a whole batch has run beside it.
            grows = self._job.counts_as_growing(epoch, now)
            iteration.queue = (largest or (search.other if grows else [])) + ([] if is_usual else last)
        if taken == math.inf and search.is_whole:
            taken = epoch.fetches + search.count
        loop = SkippedLoop(frames.user_site(), epoch.trains, None if taken == math.inf else int(taken), epoch.fetches)
        loop.ran += len(iteration.queue)
        loop.sizes_vary, loop.searched, loop.is_searched_whole = search.sizes_vary, search.count, search.is_whole
        # An error in training on the batches that were chosen is the script's own.
        self._job.skipped.latest = None if epoch.trains else "validation"
        return self._job.note_skip(epoch, loop, now)


@contextlib.contextmanager
def patched_around(session: Session, job: Job) -> Iterator[None]:
    """Patch the loaders on both sides of the watchers, which are installed inside the block."""
    loaders, plain_fetch = _Loaders(session, job), _BaseDataLoaderIter.__next__

    # The watchers, like the script, see an epoch that ends after the batches that were chosen.
    @wrap(_BaseDataLoaderIter, "__next__")
    def give_what_is_left(original: Any, iterator: Any) -> Any:
        queue = loaders.queue_of(iterator)
        if queue is None:
            return original(iterator)
        if not queue:
            raise StopIteration
        return queue.pop(0)

    yield

    # Persistent workers keep one iterator for every epoch.
    @wrap(DataLoader, "__iter__")
    def begin(original: Any, loader: DataLoader[Any]) -> Any:
        iterator = original(loader)
        loaders.began(iterator)
        return iterator

    # Before the watchers begin a step and time the fetch.
    @wrap(_BaseDataLoaderIter, "__next__")
    def skip_when_due(original: Any, iterator: Any) -> Any:
        if threading.get_ident() != session.driver_thread or not session.is_between_phases:
            return original(iterator)
        if error := loaders.fetching(iterator, lambda: plain_fetch(iterator)):
            raise error
        try:
            batch = original(iterator)
        except StopIteration:
            loaders.ran_out(iterator)
            raise
        loaders.fetched(iterator, batch)
        return batch
