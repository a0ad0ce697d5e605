"""Runs a DataParallel script on one GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dpdoctor.strategies.base import Conversion

if TYPE_CHECKING:
    from dpdoctor.tracker.session import Session


class OnOneGpu(Conversion):
    strategy = "single"

    def install(self, session: Session, rank: int, rendezvous: str) -> None:
        from dpdoctor.strategies.dp.hooks import routing

        routing.keep_to_one_gpu()
        routing.install(session)
