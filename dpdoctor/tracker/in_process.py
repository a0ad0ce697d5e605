"""Attaches the tracker to a program that is already running, such as a notebook, and detaches it again."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

import torch
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer

from dpdoctor.backends.cuda.backend import CudaBackend
from dpdoctor.backends.cuda.uuids import device_uuids as device_uuids
from dpdoctor.compat import frames, manifest, patch
from dpdoctor.errors import DpdoctorError
from dpdoctor.record.exchange import Settings, check_torch
from dpdoctor.record.trace import Trace
from dpdoctor.tracker import watchers
from dpdoctor.tracker.exit_handler import ExitHandler
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers.optimizers import watch_existing_classes

_watching = threading.Lock()


def check_can_watch() -> None:
    if not torch.cuda.is_available():
        raise DpdoctorError("watch() needs real GPUs.", "To simulate them, put the code in a file and call profile().")
    if _watching.locked():
        raise DpdoctorError("Another watch() block is open.", "Leave it first.")
    check_torch(torch.__version__, "cuda")


@contextlib.contextmanager
def tracking(settings: Settings, trace: Trace) -> Iterator[None]:
    trace.torch, exit_handler = str(torch.__version__), ExitHandler(None, trace)
    manifest.check(torch, trace.notes, skip=["simulated", "guard", "experiments"])
    frames.count_as_library(torch.__path__[0])
    existing = gc.get_objects()
    with _watching, patch.undone_afterwards(), _module_hooks_restored():
        torch.cuda.init()
        for device in range(torch.cuda.device_count()):
            torch.cuda.reset_peak_memory_stats(device)
        backend = CudaBackend(settings)
        backend.graphs_may_run = any(issubclass(type(found), torch.cuda.CUDAGraph) for found in existing)
        session = Session(settings, backend, exit_handler)
        watchers.install(session)
        watch_existing_classes(Optimizer)
        for kind, adopt in session.adopters.items():
            for found in (found for found in existing if issubclass(type(found), kind)):
                session.shielded(adopt)(found)
        # The tracker must not keep these objects alive.
        existing, found = [], None
        session.save_now()
        try:
            yield
        except Exception as error:
            exit_handler.fail(error)
            raise
        finally:
            exit_handler.finish("finished")
            session.active = False
            with contextlib.suppress(RuntimeError):
                torch.cuda.memory._record_memory_history(None)


@contextlib.contextmanager
def _module_hooks_restored() -> Iterator[None]:
    """Remove the tracker's hooks from torch's global tables on exit, and leave any that the program added."""
    try:
        yield
    finally:
        tables = [
            table
            for name, table in vars(module_hooks).items()
            if name.startswith("_global_") and isinstance(table, dict)
        ]
        ours = [key for table in tables for key, hook in table.items() if _is_ours(hook)]
        for table in tables:
            for key in ours:
                table.pop(key, None)


def _is_ours(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("dpdoctor.")
