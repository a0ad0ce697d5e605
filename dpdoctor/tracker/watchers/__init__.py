"""Installs the tracker's hooks in torch. Each watches one thing and reports to the session.

Only `short_epochs` and `repeated_samples` change a result. `base` says how their errors are kept from the script.
"""

from __future__ import annotations

from dpdoctor.strategies.registry import modules_named
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers import (
    backward,
    collectives,
    compiled_calls,
    errors,
    graph_capture,
    loaders,
    optimizers,
    ranks,
    repeated_samples,
    saving,
    short_epochs,
    state_dicts,
    transfers,
    visibility,
)
from dpdoctor.tracker.watchers.attributes import Attributes
from dpdoctor.tracker.watchers.batch_statistics import BatchStatistics
from dpdoctor.tracker.watchers.dropped_moves import DroppedMoves
from dpdoctor.tracker.watchers.module_use import ModuleUse
from dpdoctor.tracker.watchers.modules import Modules
from dpdoctor.tracker.watchers.rank_loops import RankLoops
from dpdoctor.tracker.watchers.wrappers import Wrappers


class Watchers:
    """Installs the hooks that every script needs, and holds those that a strategy's hooks report to or listen to."""

    def __init__(self, session: Session) -> None:
        if session.settings.shorten is not None:
            short_epochs.install(session.settings.shorten, session.trace.observations)
        if session.settings.repetition is not None:
            repeated_samples.install(session.settings.repetition)
        self.session = session
        self.modules = Modules(session)
        self.wrappers = Wrappers(session, self.modules)
        self.loaders = loaders.watch(session)
        self.module_use = ModuleUse(session, self.wrappers, self.modules)
        self.attributes = Attributes(session, self.wrappers)
        self.backward = backward.BackwardListeners()
        self.batch_statistics = BatchStatistics(session)
        self.backward.before.append(self.batch_statistics.backward_began)
        self.collectives = collectives.watch(session, self.backward)
        RankLoops(session, self.loaders, self.collectives, self.backward)
        self.on_relayed_error: list[errors.ErrorListener] = []
        dropped_moves = DroppedMoves(session)
        backward.watch(session, self.backward, self.modules)
        self.optimizers = optimizers.watch(session)
        compiled_calls.watch(session, self.modules)
        transfers.watch(session, dropped_moves)
        graph_capture.watch(session)
        ranks.watch(session)
        saving.watch(session)
        state_dicts.watch(session)
        visibility.watch(session)
        errors.watch(session, self.on_relayed_error, [self.attributes.script_failed, dropped_moves.script_failed])


def install(session: Session) -> None:
    watchers = Watchers(session)
    for hooks in modules_named("hooks").values():
        hooks.install(watchers)
