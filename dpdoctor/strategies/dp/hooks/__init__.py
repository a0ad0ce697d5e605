"""DataParallel's hooks, which run inside the script."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from dpdoctor.compat.patch import replace, wrap
from dpdoctor.strategies.dp.hooks import loss_backward, parallel
from dpdoctor.strategies.dp.hooks.calls import Calls
from dpdoctor.strategies.dp.hooks.inspection import Inspector
from dpdoctor.tracker.watchers import Watchers
from dpdoctor.tracker.watchers.base import after_init


def install(watchers: Watchers) -> None:
    session = watchers.session
    inspector = Inspector(session, watchers.loaders)
    calls = Calls(session, watchers.wrappers, watchers.modules, inspector, watchers.module_use)
    parallel.watch(session, calls)
    loss_backward.watch(watchers, calls.gathered)
    watchers.modules.direct_calls.wrapper_classes += (nn.DataParallel,)
    watchers.attributes.watch(nn.DataParallel)
    watchers.on_relayed_error.append(inspector.replica_failed)

    @session.shielded
    def built(wrapper: nn.DataParallel[nn.Module]) -> None:
        devices = wrapper.device_ids
        watchers.modules.direct_calls.wrapped(wrapper.module, devices)
        if devices and (record := watchers.wrappers.add(wrapper.module, "DataParallel", devices, len(devices))):
            record.output_device, record.dim = wrapper.output_device, wrapper.dim

    session.adopters[nn.DataParallel] = built
    # The line that wraps a module is known only now, and a wrapper may never be called.
    wrap(nn.DataParallel, "__init__")(after_init(built))

    def get_attribute(wrapper: nn.Module, name: str) -> Any:
        value = super(nn.DataParallel, wrapper).__getattr__(name)  # type: ignore[misc]
        if name == "module" and not torch.compiler.is_compiling() and not session.timed:
            watchers.module_use.unwrapped(value, sys._getframe(1).f_globals.get("__name__"))
        return value

    # Tells a script that reaches for `.module` from one that kept the bare model under another name.
    replace(nn.DataParallel, "__getattr__", get_attribute)
