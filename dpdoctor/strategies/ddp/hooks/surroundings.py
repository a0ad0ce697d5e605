"""Makes a rank's own GPU the wrapper's first device, before the script's first line."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from dpdoctor.compat.patch import wrap
from dpdoctor.record.exchange import Strategy
from dpdoctor.record.trace import Trace

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def arrange(strategy: Strategy, rank: int, trace: Trace) -> None:
    if strategy.distinct_cards and rank:
        _rotate_cards(strategy, rank)
    elif rank:
        trace.gpu_shift, trace.shifted_gpus = rank, list(strategy.devices)


def rotated(cards: str, devices: Sequence[int], rank: int) -> str:
    """Rotate the entries of CUDA_VISIBLE_DEVICES that the wrapper uses, and leave the others where they are."""
    entries = cards.split(",")
    if max(devices) >= len(entries):
        # The script has yet to set the value that it trains with.
        return cards
    moved = {device: entries[devices[(place + rank) % len(devices)]] for place, device in enumerate(devices)}
    return ",".join(moved.get(device, entry) for device, entry in enumerate(entries))


def _rotate_cards(strategy: Strategy, rank: int) -> None:
    """Only for CUDA's eyes: `os.environ` keeps what the script put there, so it can be changed again."""

    @wrap(os, "putenv")
    def put(original: Any, name: Any, value: Any) -> None:
        original(name, rotated(os.fsdecode(value), strategy.devices, rank) if os.fsdecode(name) == _VISIBLE else value)

    os.putenv(_VISIBLE, os.environ.get(_VISIBLE) or ",".join(map(str, range(strategy.visible_gpus))))
