"""Runs a DataParallel script as it is written, and counts the samples in its steps."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dpdoctor.strategies.base import Conversion

if TYPE_CHECKING:
    from dpdoctor.tracker.session import Session


class AsWritten(Conversion):
    def install(self, session: Session, rank: int, rendezvous: str) -> None:
        from dpdoctor.strategies.dp.hooks import routing, sample_pairs

        routing.install(session)
        sample_pairs.watch(session)
