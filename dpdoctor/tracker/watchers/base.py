"""Keeps a watcher's errors from reaching the script."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from dpdoctor.tracker.session import Session


class Watcher:
    """Shields every public method: if one raises, the report says so and the caller gets None.

    So a patch only calls the original and a watcher's public methods, which do all the inspecting.
    """

    # The public methods that run in light steps too, if not all of them do. The others return None there.
    in_light_steps: tuple[str, ...] | None = None

    def __init__(self, session: Session) -> None:
        self._session = session
        for name, member in vars(type(self)).items():
            if isinstance(member, FunctionType) and not name.startswith("_"):
                in_light_steps = self.in_light_steps is None or name in self.in_light_steps
                setattr(self, name, session.shielded(getattr(self, name), in_light_steps))


def after_init(observe: Callable[[Any], object]) -> Callable[..., None]:
    """Return a wrapper for a constructor, which passes each new object to a shielded `observe`."""

    def build(original: Any, built: Any, /, *args: Any, **kwargs: Any) -> None:
        original(built, *args, **kwargs)
        observe(built)

    return build
