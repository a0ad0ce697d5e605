"""Records the CUDA contexts that each rank opens, and saves the trace of the process that spawns the ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessContext

from dpdoctor.compat.patch import wrap
from dpdoctor.tracker.session import Session


def watch(session: Session) -> None:
    save_now = session.shielded(session.save_now)
    saved_before_waiting = False

    def note_contexts() -> None:
        if session.trace.rank is not None and session.backend.started:
            has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
            session.trace.contexts = list(filter(has_context, range(torch.cuda.device_count())))

    session.before_drain.append(session.shielded(note_contexts))

    # The process that spawned the ranks may be ended while it waits for them.
    @wrap(ProcessContext, "join")
    def wait_for_ranks(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal saved_before_waiting
        if not saved_before_waiting:
            saved_before_waiting = True
            save_now()
        return original(*args, **kwargs)
