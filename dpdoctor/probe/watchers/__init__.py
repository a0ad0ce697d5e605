"""The probe's hooks into torch. Each watches one thing and tells the session; none changes a result."""

from dpdoctor.probe.session import Session
from dpdoctor.probe.watchers import (
    backward,
    errors,
    feeds,
    loaders,
    optimizers,
    parallel,
    ranks,
    state_dicts,
    transfers,
    visibility,
)
from dpdoctor.probe.watchers.attributes import Attributes
from dpdoctor.probe.watchers.dropped_moves import DroppedMoves
from dpdoctor.probe.watchers.inspection import Inspector
from dpdoctor.probe.watchers.module_use import ModuleUse
from dpdoctor.probe.watchers.modules import Modules
from dpdoctor.probe.watchers.validation import Validation
from dpdoctor.probe.watchers.wrappers import Wrappers


def install(session: Session) -> None:
    modules = Modules(session)
    wrappers = Wrappers(session, modules)
    known_loaders = loaders.watch(session)
    inspector = Inspector(session, known_loaders)
    use = ModuleUse(session, wrappers, Validation(session, known_loaders))
    gathered = parallel.watch(session, wrappers, modules, inspector, use)
    backward.watch(session, gathered, modules)
    optimizers.watch(session)
    transfers.watch(session)
    ranks.watch(session, wrappers)
    feeds.watch(session, known_loaders)
    state_dicts.watch(session)
    visibility.watch(session)
    errors.watch(session, inspector, [Attributes(session, wrappers).script_failed, DroppedMoves(session).script_failed])
