"""Sets the tracker up before the script's first line, and attaches it when the script imports torch."""

from __future__ import annotations

import os
import sys
import warnings
from types import ModuleType

from dpdoctor.compat import frames, manifest
from dpdoctor.compat.imports import on_failure, when_imported
from dpdoctor.errors import DpdoctorError
from dpdoctor.record.exchange import FOLDER_VARIABLE, RANK_VARIABLE, Exchange, Settings, check_torch
from dpdoctor.strategies.base import Conversion
from dpdoctor.tracker import guard, seeding, stdin
from dpdoctor.tracker.exit_handler import ExitHandler, new_trace
from dpdoctor.tracker.guard import large_checkpoints


def start() -> None:
    if "multiprocessing.resource_tracker" in sys.orig_argv[-1]:
        # It cleans up after a stopped script, and would warn that the script leaked.
        warnings.filterwarnings("ignore", "resource_tracker")
        return
    exchange = Exchange(os.environ[FOLDER_VARIABLE])
    settings = exchange.settings()
    frames.count_as_users(settings.user_paths)
    if settings.write_guard:
        exempt = [exchange.tracker_files, exchange.temp_folder(_copy()), *settings.compiler_caches.values()]
        guard.install(settings.guard or "python", exchange.scratch(_copy()), exempt, exchange.read_only_file)
    trace = new_trace()
    exit_handler = ExitHandler(exchange, trace)
    exit_handler.launcher_pid = settings.launcher_pid
    exit_handler.watch()
    stdin.watch(exit_handler.answers)
    on_failure(lambda module, error: exit_handler.give_up(_explain(module, error)))
    # It may be what imports torch, and the hooks that attach then must wait for the rest of it.
    when_imported("safetensors.torch", lambda _: None)
    when_imported("torch", lambda torch: _attach(torch, settings, exit_handler, exchange))
    if settings.write_guard and settings.backend == "simulated" and not settings.real_values:
        large_checkpoints.install()
    if settings.fake_missing:
        from dpdoctor.tracker import stand_ins

        stand_ins.install(settings, exchange, trace)
    if settings.experiment is not None:
        from dpdoctor.codemod.experiment import sources

        sources.substitute(settings.experiment)
    if settings.is_seeded:
        seed = settings.conversion.seed(_rank(settings.conversion)) if settings.conversion else _copy()
        seeding.seed_process(seed, rank_0_as_alone=bool(settings.experiment and settings.experiment.port))
    if settings.conversion is not None:
        settings.conversion.prepare(_rank(settings.conversion), trace)


def _copy() -> int:
    return int(os.environ.get(RANK_VARIABLE, 0))


def _rank(conversion: Conversion) -> int:
    return conversion.running[_copy()]


def _explain(module: str, error: Exception) -> str:
    return str(error) if isinstance(error, DpdoctorError) else f"dpdoctor cannot attach to {module}: {error!r}."


def _attach(torch: ModuleType, settings: Settings, exit_handler: ExitHandler, exchange: Exchange) -> None:
    exit_handler.trace.torch = str(torch.__version__)
    check_torch(exit_handler.trace.torch, settings.backend)
    in_use = {
        "cuda": settings.backend == "cuda",
        "simulated": settings.backend == "simulated",
        "guard": settings.write_guard,
        "stand-ins": settings.fake_missing,
        "experiments": settings.conversion or settings.experiment,
    }
    manifest.check(torch, exit_handler.trace.notes, skip=[part for part, used in in_use.items() if not used])
    frames.count_as_library(torch.__path__[0])
    # The hooks that torch.compile warns of are ours.
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
    from dpdoctor.backends.choice import install_backend
    from dpdoctor.tracker import skipping, unrun, watchers
    from dpdoctor.tracker.session import Session

    session = Session(settings, install_backend(settings), exit_handler)
    with skipping.around_watchers(session):
        watchers.install(session)
        unrun.watch(session)
    if settings.conversion is not None:
        settings.conversion.install(session, _rank(settings.conversion), exchange.rendezvous)
    if settings.experiment is not None:
        from dpdoctor.codemod.experiment.start import begin

        begin(settings.experiment, exit_handler.answers)
