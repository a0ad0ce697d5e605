"""Records attributes of a wrapped module that the script looks for, or sets, on the wrapper."""

from __future__ import annotations

import inspect
import re
import sys
import traceback
from types import FrameType
from typing import Any

import torch
from torch import nn

from dpdoctor.compat import frames
from dpdoctor.compat.patch import replace
from dpdoctor.record.basics import Site
from dpdoctor.record.observations import HiddenAttribute
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers.base import Watcher
from dpdoctor.tracker.watchers.wrappers import Wrappers

_MAX_RECORDS = 8
_PROTOCOLS = {"is not subscriptable": "__getitem__", "is not iterable": "__iter__", "has no len": "__len__"}
_MISSING = object()


class Attributes(Watcher):
    def __init__(self, session: Session, wrappers: Wrappers) -> None:
        super().__init__(session)
        self._known, self._wrappers = session.trace.observations.hidden_attributes, wrappers
        self._classes: tuple[type[Any], ...] = ()

    def watch(self, kind: Any) -> None:
        """Watch a class of wrappers that keep their module as `module`."""
        self._classes += (kind,)

        def set_attribute(wrapper: Any, name: str, value: Any) -> None:
            if not torch.compiler.is_compiling():
                self.assigning(wrapper, name, value, sys._getframe(1))
            super(kind, wrapper).__setattr__(name, value)

        # An assignment to the wrapper succeeds, and the module keeps its old value.
        replace(kind, "__setattr__", set_attribute)

    def script_failed(self, error: BaseException) -> None:
        lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        site = frames.first_user_site(reversed(lines))
        if isinstance(error, AttributeError) and isinstance(error.obj, self._classes) and error.name:
            self._note(type(error.obj).__name__, error.obj.module, error.name, site)
        names = "|".join(kind.__name__ for kind in self._classes)
        refused = re.search(f"'({names})'", str(error)) if type(error) is TypeError else None
        for words, name in _PROTOCOLS.items():
            for module in self._wrappers.modules() if refused and words in str(error) else ():
                self._note(refused[1] if refused else "", module, name, site)

    def assigning(self, wrapper: nn.Module, name: str, value: Any, caller: FrameType) -> None:
        if not frames.user_file(caller.f_code.co_filename):
            return
        # A subclass may set attributes of its own.
        if type(wrapper) not in self._classes or _look_up(wrapper, name) is not _MISSING:
            return
        module: Any = wrapper.module
        held = _look_up(module, name)
        is_setting = isinstance(held, int | float | str) and isinstance(value, int | float | str) and held != value
        is_part = isinstance(held, nn.Module | torch.Tensor) and held is not value
        if is_setting or is_part:
            self._note(type(wrapper).__name__, module, name, frames.user_site(), assigned=True)

    def _note(self, wrapper: str, module: nn.Module, name: str, site: Site | None, assigned: bool = False) -> None:
        value = _look_up(module, name)
        if value is not _MISSING and all(known.site != site for known in self._known):
            del self._known[_MAX_RECORDS:]
            is_method = inspect.isfunction(value)
            self._known.append(HiddenAttribute(wrapper, type(module).__name__, name, site, is_method, assigned))


def _look_up(module: nn.Module, name: str) -> Any:
    """Return the module's attribute without running any property."""
    for store in (module._modules, module._parameters, module._buffers):
        if name in store:
            return store[name]
    return inspect.getattr_static(module, name, _MISSING)
