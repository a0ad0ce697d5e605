"""The probe's hooks into torch. Each watches one thing and tells the session.

None but `short_epochs` changes a result. `base` says how their faults are kept from the script.
"""

from dpdoctor.strategies.ddp.hooks import ranks
from dpdoctor.strategies.ddp.hooks.feeds import Feeds
from dpdoctor.strategies.dp.hooks import parallel
from dpdoctor.strategies.dp.hooks.calls import Calls
from dpdoctor.strategies.dp.hooks.inspection import Inspector
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers import (
    backward,
    errors,
    loaders,
    optimizers,
    short_epochs,
    state_dicts,
    transfers,
    visibility,
)
from dpdoctor.tracker.watchers.attributes import Attributes
from dpdoctor.tracker.watchers.dropped_moves import DroppedMoves
from dpdoctor.tracker.watchers.module_use import ModuleUse
from dpdoctor.tracker.watchers.modules import Modules
from dpdoctor.tracker.watchers.validation import Validation
from dpdoctor.tracker.watchers.wrappers import Wrappers


def install(session: Session) -> None:
    if session.settings.shorten is not None:
        short_epochs.install(session.settings.shorten, session.trace.observations)
    modules = Modules(session)
    wrappers = Wrappers(session, modules)
    known_loaders = loaders.watch(session)
    inspector = Inspector(session, known_loaders)
    validation = Validation(session, known_loaders)
    use = ModuleUse(session, wrappers, modules, validation)
    calls = Calls(session, wrappers, modules, inspector, use)
    dropped_moves = DroppedMoves(session)
    parallel.watch(session, calls)
    backward.watch(session, calls.gathered, modules, validation)
    optimizers.watch(session)
    transfers.watch(session, dropped_moves)
    ranks.watch(session, wrappers, use, Feeds(session, known_loaders))
    state_dicts.watch(session)
    visibility.watch(session)
    errors.watch(session, inspector, [Attributes(session, wrappers).script_failed, dropped_moves.script_failed])
