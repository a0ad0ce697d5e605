"""Errors that torch catches in a replica's thread and raises again in the caller's."""

from __future__ import annotations

import sys
from typing import Any

from torch._utils import ExceptionWrapper

from dpdoctor.hooks.patch import wrap
from dpdoctor.probe.ending import describe_error, hide_our_frames
from dpdoctor.probe.session import Session


def watch(session: Session) -> None:
    origins: dict[str, Any] = {}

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

    @wrap(ExceptionWrapper, "reraise")
    def raise_again(original: Any, wrapper: Any) -> None:
        session.ending.relayed = origins.get(wrapper.where)
        original(wrapper)
