"""Detects a script that trains a wrapped module without calling its wrapper."""

from __future__ import annotations

from dpdoctor.record.observations import DirectUse
from dpdoctor.record.trace import Trace, Wrapper


def bypass_of(trace: Trace, wrapper: Wrapper) -> DirectUse | None:
    """Return the direct use of the wrapper's module, if the script trains that way in at least half of its steps.

    A DataParallel that the script builds and never touches does not count.
    """
    for use in trace.observations.direct_uses:
        is_regular = use.steps >= min(2, trace.steps) and 2 * use.steps >= trace.hooked_steps
        if use.wrapper == wrapper.id and use.steps and is_regular:
            return use if use.through_wrapper or wrapper.kind == "DistributedDataParallel" else None
    return None


def is_bypassed(trace: Trace, wrapper: Wrapper) -> bool:
    return bypass_of(trace, wrapper) is not None
