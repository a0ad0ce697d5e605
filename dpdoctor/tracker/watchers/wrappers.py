"""Keeps one record for each wrapped module, without putting anything on the module or its wrapper."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import nn

from dpdoctor.compat import frames
from dpdoctor.compat.patch import wrap
from dpdoctor.record.trace import Wrapper
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers.base import Watcher, then_tell
from dpdoctor.tracker.watchers.layers import list_layers
from dpdoctor.tracker.watchers.modules import Modules

Kind = Literal["DataParallel", "data_parallel", "DistributedDataParallel"]


class Wrappers(Watcher):
    def __init__(self, session: Session, modules: Modules) -> None:
        super().__init__(session)
        self._modules = modules
        self._by_module: dict[int, tuple[weakref.ref[nn.Module], Wrapper]] = {}
        self._by_making: dict[object, tuple[weakref.ref[Any], Wrapper]] = {}
        # Told of each module that is wrapped.
        self.listeners: list[Callable[[nn.Module, Wrapper], None]] = []
        session.adopters[nn.DataParallel] = self.built
        # The line that wraps a module is known only now, and a wrapper may never be called.
        wrap(nn.DataParallel, "__init__")(then_tell(self.built))

    def built(self, wrapper: nn.DataParallel[nn.Module]) -> None:
        self._modules.direct_calls.wrapped(wrapper.module, wrapper.device_ids)
        if wrapper.device_ids:
            record = self._add(wrapper.module, "DataParallel", wrapper.device_ids)
            record.output_device, record.dim = wrapper.output_device, wrapper.dim

    def distributed(self, module: nn.Module, devices: Sequence[int]) -> None:
        self._add(module, "DistributedDataParallel", devices)

    def _add(self, module: nn.Module, kind: Kind, devices: Sequence[int]) -> Wrapper:
        self._modules.meet(module)
        site, module_type = frames.user_site(), type(module).__name__
        # A script that wraps the same weights anew in every step, even in a new module, still has one wrapper.
        weights = next(module.parameters(), module)
        making = site, module_type, tuple(devices), id(weights)
        reference, record = self._by_making.get(making, (None, None))
        if record is None or reference is None or reference() is not weights:
            records, layers = self._session.trace.wrappers, list_layers(module, self._modules)
            children = [name for name, _ in module.named_children()]
            record = Wrapper(len(records), kind, site, module_type, list(devices), children=children, layers=layers)
            records.append(record)
            self._by_making[making] = weakref.ref(weights), record
        elif self._find(module) is record:
            return record
        self._by_module = {key: entry for key, entry in self._by_module.items() if entry[0]() is not None}
        self._by_module[id(module)] = weakref.ref(module), record
        for listen in self.listeners:
            listen(module, record)
        return record

    def modules(self) -> list[nn.Module]:
        alive = (reference() for reference, _ in self._by_module.values())
        return [module for module in alive if module is not None]

    def around(self, module: nn.Module, devices: Sequence[int]) -> Wrapper | None:
        """The record for a module that is being replicated, by a wrapper or by the functional form."""
        return self._find(module) or self._add(module, "data_parallel", devices)

    def _find(self, module: nn.Module) -> Wrapper | None:
        reference, record = self._by_module.get(id(module), (None, None))
        return record if reference is not None and reference() is module else None
