"""Makes a rank's own GPU the script's `cuda:0`, before the script's first line."""

from __future__ import annotations

import os
from typing import Any

from dpdoctor.hooks.patch import wrap
from dpdoctor.record.exchange import Strategy
from dpdoctor.record.trace import Trace

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def arrange(strategy: Strategy, rank: int, trace: Trace) -> None:
    if strategy.distinct_cards and rank:
        _rotate_cards(rank, strategy.ranks)
    else:
        trace.gpu_shift = rank


def rotated(cards: str, rank: int) -> str:
    entries = cards.split(",")
    return ",".join(entries[rank:] + entries[:rank])


def _rotate_cards(rank: int, ranks: int) -> None:
    """Only for CUDA's eyes: `os.environ` keeps what the script put there, so it can be changed again."""

    @wrap(os, "putenv")
    def put(original: Any, name: Any, value: Any) -> None:
        original(name, rotated(os.fsdecode(value), rank) if os.fsdecode(name) == _VISIBLE else value)

    os.putenv(_VISIBLE, os.environ.get(_VISIBLE) or ",".join(map(str, range(ranks))))
