"""The probe's hooks into torch. Each watches one thing and tells the session; none changes a result."""

from dpdoctor.probe.session import Session
from dpdoctor.probe.watchers import backward, errors, loaders, optimizers, parallel, ranks, transfers
from dpdoctor.probe.watchers.modules import Modules
from dpdoctor.probe.watchers.wrappers import Wrappers


def install(session: Session) -> None:
    modules = Modules(session)
    wrappers = Wrappers(session, modules)
    gathered = parallel.watch(session, wrappers, modules)
    backward.watch(session, gathered, modules)
    optimizers.watch(session)
    loaders.watch(session)
    transfers.watch(session)
    ranks.watch(session, wrappers)
    errors.watch(session)
