"""Sets the probe up before the script's first line, and attaches it when the script imports torch."""

from __future__ import annotations

import os
import socket
import sys
import warnings
from types import ModuleType

from dpdoctor.errors import DpdoctorError
from dpdoctor.hooks import frames
from dpdoctor.hooks.imports import when_imported
from dpdoctor.probe import guard
from dpdoctor.probe.ending import Ending
from dpdoctor.record.exchange import FOLDER_VARIABLE, Exchange, Settings
from dpdoctor.record.trace import Trace


def start() -> None:
    if "multiprocessing.resource_tracker" in sys.orig_argv[-1]:
        # It tidies up after a stopped script, and would blame the script for the need.
        warnings.filterwarnings("ignore", "resource_tracker")
        return
    exchange = Exchange(os.environ[FOLDER_VARIABLE])
    settings = exchange.settings()
    frames.count_as_users(settings.user_paths)
    if settings.write_guard:
        guard.install(exchange.scratch, exempt=[exchange.probe_files])
    trace = Trace(socket.gethostname(), os.getpid(), sys.version.split()[0])
    ending = Ending(exchange, trace)
    ending.watch()
    when_imported("torch", lambda torch: _attach(torch, settings, ending))


def _attach(torch: ModuleType, settings: Settings, ending: Ending) -> None:
    ending.trace.torch = str(torch.__version__)
    frames.count_as_library(torch.__path__[0])
    try:
        from dpdoctor.backends.choice import install_backend
        from dpdoctor.probe import watchers
        from dpdoctor.probe.session import Session

        session = Session(settings, install_backend(settings), ending)
        watchers.install(session)
    except DpdoctorError as error:
        ending.give_up(str(error))
    except Exception as error:
        ending.give_up(f"dpdoctor cannot attach to torch {torch.__version__}: {error!r}.")
