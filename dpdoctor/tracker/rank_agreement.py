"""Has the ranks agree on their light steps, through the process group's store and with no collective."""

from __future__ import annotations

import time
from typing import Any

import torch.distributed as dist

_MAX_WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.002


def agree_on_last_step(step: int) -> int:
    if not dist.is_initialized():
        return step
    return vote(dist.distributed_c10d._get_default_store(), dist.get_world_size(), step)


def vote(store: Any, ranks: int, step: int) -> int:
    """Return the last light step of all ranks. It is 0 if any rank proposes 0, or does not answer in time."""
    store.add("dpdoctor/vetoes", int(step == 0))
    votes, deadline = store.add("dpdoctor/votes", 1), time.monotonic() + _MAX_WAIT_SECONDS
    while step and votes < ranks and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        votes = store.add("dpdoctor/votes", 0)
    proposal = step if votes >= ranks and not store.add("dpdoctor/vetoes", 0) else 0
    # The first to decide does so for all, so a rank that comes late gets the same answer.
    return int(store.compare_set("dpdoctor/last light step", "", str(proposal)))
