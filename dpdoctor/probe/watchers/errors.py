"""The error that ends the script, and those that torch catches in a replica's thread and raises in the caller's."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch._utils import ExceptionWrapper

from dpdoctor.backends.tensors import shape_of, tensors_in
from dpdoctor.hooks.patch import wrap
from dpdoctor.probe.ending import describe_error, hide_our_frames
from dpdoctor.probe.session import Session
from dpdoctor.probe.watchers.inspection import Inspector


def watch(session: Session, inspector: Inspector, examiners: Sequence[Callable[[BaseException], None]]) -> None:
    """`examiners` are shown the error that ends the script."""
    _watch_replicas(session, inspector)

    def note_backward_root(error: BaseException) -> None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            root = frame.f_locals.get("tensors") if frame.f_globals.get("__name__") == "torch.autograd" else None
            for _, tensor in tensors_in(root):
                session.trace.observations.backward_root = shape_of(tensor)

    def examine(error: BaseException | None) -> None:
        for examiner in (note_backward_root, *examiners) if isinstance(error, Exception) else ():
            session.shielded(examiner)(error)  # type: ignore[arg-type]

    @wrap(threading, "excepthook")
    def thread_failed(original: Any, failure: Any) -> None:
        if threading.get_ident() == session.driver_thread and failure.exc_type is not SystemExit:
            session.shielded(session.ending.fail)(failure.exc_value)
            session.trace.error_in_thread = True
        original(failure)

    @wrap(sys, "exit")
    def examine_the_cause(original: Any, status: object = None) -> None:
        # Hydra and torch's spawn catch the script's error, print it and exit.
        examine(sys.exc_info()[1] if status else None)
        original(status)

    session.before_drain.append(lambda: examine(getattr(sys, "last_value", None)))


def _watch_replicas(session: Session, inspector: Inspector) -> None:
    origins: dict[str, Any] = {}
    replica_failed = session.shielded(inspector.replica_failed)

    @wrap(ExceptionWrapper, "__init__")
    def catch(original: Any, wrapper: Any, exc_info: Any = None, *args: Any, **kwargs: Any) -> None:
        kind, error, _ = exc_info = exc_info or sys.exc_info()
        if error is None:
            original(wrapper, exc_info, *args, **kwargs)
            return
        # The wrapper keeps the traceback as text, so this is the last chance to see it.
        hide_our_frames(error)
        original(wrapper, (kind, error, error.__traceback__), *args, **kwargs)
        origins[wrapper.where] = describe_error(error)
        replica_failed(error, wrapper.where)

    @wrap(ExceptionWrapper, "reraise")
    def raise_again(original: Any, wrapper: Any) -> None:
        session.ending.relayed = origins.get(wrapper.where)
        original(wrapper)
