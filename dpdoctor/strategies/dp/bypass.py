"""Whether a script trains a wrapped module without going through its wrapper."""

from __future__ import annotations

from dpdoctor.record.observations import DirectUse
from dpdoctor.record.trace import Trace, Wrapper


def bypass_of(trace: Trace, wrapper: Wrapper) -> DirectUse | None:
    """A call now and then is not a bypass. Nor is a DataParallel that the script builds and never touches."""
    for use in trace.observations.direct_uses:
        is_habit = use.steps >= min(2, trace.steps) and 2 * use.steps >= trace.steps
        if use.wrapper == wrapper.id and use.steps and is_habit:
            return use if use.through_wrapper or wrapper.kind == "DistributedDataParallel" else None
    return None


def is_bypassed(trace: Trace, wrapper: Wrapper) -> bool:
    return bypass_of(trace, wrapper) is not None
