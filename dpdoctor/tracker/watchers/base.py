"""Keeps a watcher's faults from the script."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from dpdoctor.tracker.session import Session


class Watcher:
    """Every public method is shielded: if it fails, the report says so and the caller gets None.

    So a patch only calls the original and a watcher's public methods, and leaves all the looking to those.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        for name, member in vars(type(self)).items():
            if isinstance(member, FunctionType) and not name.startswith("_"):
                setattr(self, name, session.shielded(getattr(self, name)))


def then_tell(observe: Callable[[Any], object]) -> Callable[..., None]:
    """For wrapping a constructor: a shielded `observe` is shown each object once it is built."""

    def build(original: Any, built: Any, /, *args: Any, **kwargs: Any) -> None:
        original(built, *args, **kwargs)
        observe(built)

    return build
