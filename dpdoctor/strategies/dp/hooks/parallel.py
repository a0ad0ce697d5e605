"""Hooks DataParallel's five phases: scatter, replicate, apply, gather and reduce.

The hooks sit on the functions that the class, its subclasses and the functional form all end up in,
and on `torch.nn.parallel.comm` below them, which hand-written wrappers call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import comm

from dpdoctor.compat.patch import wrap
from dpdoctor.strategies.dp.hooks.calls import Calls
from dpdoctor.tracker.session import Session

# Called with the arguments of torch's function. One that runs afterwards gets the result first.
Observer = Callable[..., None]


def watch(session: Session, calls: Calls) -> None:
    _watch_functions(session, calls)
    _watch_communication(session, calls)


def _as_phase(
    session: Session, calls: Calls, phase: str, before: Observer | None = None, after: Observer | None = None,
    failed: Observer | None = None,
) -> Callable[..., Any]:  # fmt: skip
    """Return a hook that runs a torch function as `phase`, and calls the observers around it."""

    def run(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A light step only needs to see where a call may begin.
        if session.is_light() and (phase == "gather" or session.current.phase in (phase, "backward")):
            return original(*args, **kwargs)
        activity = calls.enter(phase)
        try:
            if before:
                before(*args, **kwargs)
            result = original(*args, **kwargs)
            if after:
                after(result, *args, **kwargs)
            if activity:
                calls.succeeded(phase)
            return result
        except Exception as error:
            if failed:
                failed(*args, **kwargs)
            if activity:
                calls.failed(phase, error)
            raise
        finally:
            if activity:
                session.leave(activity)

    return run


def _watch_functions(session: Session, calls: Calls) -> None:
    # In `torch.nn.parallel` itself, functions shadow the modules of the same names.
    scatter_gather, replicate, parallel_apply, data_parallel = (
        sys.modules[f"torch.nn.parallel.{name}"]
        for name in ("scatter_gather", "replicate", "parallel_apply", "data_parallel")
    )
    importers = data_parallel, torch.nn.parallel
    # These see whole arguments, modules and outputs, and so know what each tensor is called.
    wrap(scatter_gather, "scatter_kwargs", *importers)(_as_phase(session, calls, "scatter", calls.scattering))
    wrap(replicate, "replicate", *importers)(_as_phase(session, calls, "replicate", calls.replicating))
    wrap(scatter_gather, "gather", *importers)(
        _as_phase(session, calls, "gather", calls.gathering, calls.returned, calls.gather_failed)
    )

    # The replicas run in here, where the hooks for the script's own calls must not follow them.
    @wrap(parallel_apply, "parallel_apply", *importers)
    def apply_replicas(original: Any, modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> Any:
        activity = calls.enter("apply")
        if activity is None:
            return original(modules, inputs, kwargs_tup, devices)
        try:
            results = original(modules, *calls.applying(modules, inputs, kwargs_tup) or (inputs, kwargs_tup), devices)
            calls.succeeded("apply")
            return results
        except Exception as error:
            calls.apply_failed(inputs, kwargs_tup)
            calls.failed("apply", error)
            raise
        finally:
            calls.applied()
            session.leave(activity)


def _watch_communication(session: Session, calls: Calls) -> None:
    """Hook the functions that copy tensors between GPUs, in the backward pass too."""
    wrap(comm, "scatter")(_as_phase(session, calls, "scatter", after=calls.scattered))
    wrap(comm, "broadcast_coalesced")(_as_phase(session, calls, "replicate", after=calls.broadcast))
    wrap(comm, "gather")(_as_phase(session, calls, "gather", after=calls.joined))

    @wrap(comm, "reduce_add_coalesced")
    def reduce(original: Any, /, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if session.is_light():
            return original(inputs, *args, **kwargs)
        with session.phase("reduce"):
            sums = ()
            try:
                return (sums := original(inputs, *args, **kwargs))
            finally:
                # Also when it ran out of memory, which is when the owners matter most.
                calls.reduced(inputs, sums)
