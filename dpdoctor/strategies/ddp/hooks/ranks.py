"""DistributedDataParallel and the processes that run it."""

from __future__ import annotations

from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessContext
from torch.nn.parallel import DistributedDataParallel

from dpdoctor.backends.tensors import gpu_of
from dpdoctor.compat.patch import wrap
from dpdoctor.strategies.ddp.hooks.feeds import Feeds
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers.module_use import ModuleUse
from dpdoctor.tracker.watchers.wrappers import Wrappers


def watch(session: Session, wrappers: Wrappers, use: ModuleUse, feeds: Feeds) -> None:
    save_now = session.shielded(session.save_now)
    saved_before_waiting = False

    @session.shielded
    def built(wrapper: DistributedDataParallel) -> None:
        devices = {gpu_of(parameter) for parameter in wrapper.module.parameters()}
        wrappers.distributed(wrapper.module, sorted(d for d in devices if d is not None))
        session.trace.rank = torch.distributed.get_rank()

    @session.shielded
    def called(wrapper: DistributedDataParallel, arguments: Any) -> None:
        use.wrapper_called(wrapper.module)
        if wrapper.training and torch.is_grad_enabled():
            feeds.training(arguments)

    def note_contexts() -> None:
        if session.trace.rank is not None and session.backend.started:
            has_context = getattr(torch._C, "_cuda_hasPrimaryContext", lambda device: False)
            session.trace.contexts = list(filter(has_context, range(torch.cuda.device_count())))

    session.before_drain.append(session.shielded(note_contexts))

    # What is allocated in here is the gradients' buckets.
    @wrap(DistributedDataParallel, "__init__")
    def build(original: Any, wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
        with session.phase("buckets"):
            original(wrapper, *args, **kwargs)
        built(wrapper)
        # If another rank crashes in its first step, this one is killed with no chance to save.
        save_now()

    # Every forward pass begins here, a subclass's too. The buckets are rebuilt here, once, in the second.
    @wrap(DistributedDataParallel, "_pre_forward")
    def prepare(original: Any, wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(wrapper, *args, **kwargs)
        called(wrapper, (args, kwargs))
        with session.phase("buckets"):
            return original(wrapper, *args, **kwargs)

    # The process that spawned the ranks may be ended while it waits for them.
    @wrap(ProcessContext, "join")
    def wait_for_ranks(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal saved_before_waiting
        if not saved_before_waiting:
            saved_before_waiting = True
            save_now()
        return original(*args, **kwargs)
