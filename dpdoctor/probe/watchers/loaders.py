"""Fetches from a DataLoader."""

from __future__ import annotations

import dis
import threading
import time
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpdoctor.hooks import frames
from dpdoctor.hooks.patch import wrap
from dpdoctor.probe.session import Session


def watch(session: Session) -> None:
    @wrap(_BaseDataLoaderIter, "__next__")
    def fetch(original: Any, iterator: Any) -> Any:
        # A prefetching thread's waits are not the training loop's.
        if not session.active or threading.get_ident() != session.driver_thread or session.within("data"):
            return original(iterator)
        session.shielded(session.reach_point)(iterator if _fetched_by_for_statement() else None)
        with session.phase("data"):
            started = time.perf_counter()
            try:
                return original(iterator)
            except StopIteration:
                session.turns.loader_ran_out(iterator)
                raise
            finally:
                session.backend.waited(time.perf_counter() - started)
                session.afterwards("other")


def _fetched_by_for_statement() -> bool:
    frame = frames.user_frame()
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"
