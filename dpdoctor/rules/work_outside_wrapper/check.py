"""A module runs on the whole batch on one GPU."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from dpdoctor.analysis.advice.statements import objects_called, statement_at
from dpdoctor.analysis.timeline import Blocks
from dpdoctor.analysis.usage import site_of_call
from dpdoctor.record.run import Run
from dpdoctor.record.trace import DirectCall, Trace, Wrapper
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.work_outside_wrapper.outside import wrapped
from dpdoctor.strategies.dp.bypass import is_bypassed
from dpdoctor.units import MIB, format_shape, format_size

# More is a cell in a loop over time, which a wrapper would copy to every GPU at each turn.
_MAX_CALLS_A_STEP = 4
_MAX_MODULES = 6
# Below this a second GPU is no help, so its being idle is not worth a word.
_MIN_PEAK_FOR_A_NOTE = 256 * MIB


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    run, timeline = evidence.run, evidence.timeline
    # Several processes have split the batch already.
    if len(run.processes) != 1 or run.processes[0].rank is not None:
        return
    trace = run.processes[0]
    devices = evidence.usages[0].typical.devices if evidence.usages else [gpu.index for gpu in trace.gpus]
    calls = _candidates(timeline.blocks, trace) if len(devices) > 1 else []
    if not calls:
        return

    def saving(chosen: list[DirectCall]) -> int:
        return timeline.saving(wrapped(trace, chosen, devices))

    # Smallest first, drop each module whose wrapping adds nothing to the saving.
    for call in reversed(calls.copy()):
        fewer = [other for other in calls if other is not call]
        if fewer and saving(fewer) >= saving(calls):
            calls = fewer
    first, cure = calls[0], wrapped(trace, calls, devices)
    spare = _never_called(trace, first)
    is_alone = not any(wrapper.calls for wrapper in trace.wrappers)
    severity = "warning" if spare and is_alone else evidence.memory_severity(saving(calls))
    if severity is None and not (is_alone and run.highest_peak >= _MIN_PEAK_FOR_A_NOTE and not run.script.error):
        return
    shape = f" ({format_shape(first.shape.sizes)})" if first.shape else ""
    what = f"Part of {first.module_type}" if first.holds_wrapper else first.module_type
    message = f"{what} runs on the whole batch{shape} on GPU {first.device}"
    message += ", and the other GPUs are idle." if is_alone else ", outside any wrapper."
    if spare and spare.site:
        message += f" A wrapper is built around it at line {spare.site.line}, and never called."
    message += f" Split among {len(devices)} GPUs, the highest peak would be {format_size(max(timeline.peaks(cure)))}"
    message += "." if saving(calls) > 0 else ", which is no lower: only speed could gain."
    fix = "\n".join(dict.fromkeys(_fix(run, trace, call, devices) for call in calls))
    yield Diagnosis(severity or "note", site_of_call(trace, first.id), message, fix, cure)


def _candidates(blocks: Blocks, trace: Trace) -> list[DirectCall]:
    """Those with the most activations first."""
    if blocks.loc[blocks["category"] == "parameter", "device"].nunique() > 1:
        # The script places its layers itself.
        return []
    made = blocks[(blocks["phase"] == "forward") & (blocks["category"] == "activation")].groupby("call")["size"].sum()
    steps = max(trace.steps, 1)
    found = [
        call
        for call in trace.direct_calls
        if call.device is not None
        and call.id in made.index
        and (call.calls > 1 or steps == 1)
        and (call.calls <= _MAX_CALLS_A_STEP * (steps + 1) or not call.graphs_used)
        and not (call.shape and call.shape.sizes[:1] in ((), (1,)))
        and (not call.wrapped_for or _never_called(trace, call))
    ]
    return sorted(found, key=lambda call: -made[call.id] / call.calls)[:_MAX_MODULES]


def _never_called(trace: Trace, call: DirectCall) -> Wrapper | None:
    """The wrapper around this module, if it is unused and `wrapper-bypassed` has nothing to say of it."""
    for wrapper in trace.wrappers:
        is_around = wrapper.module_type == call.module_type and wrapper.devices == call.wrapped_for
        if is_around and len(wrapper.devices) > 1 and not wrapper.calls and not is_bypassed(trace, wrapper):
            return wrapper
    return None


def _fix(run: Run, trace: Trace, call: DirectCall, devices: list[int]) -> str:
    name, spare = _called_as(run, trace, call), _never_called(trace, call)
    order = [call.device, *(device for device in devices if device != call.device)]
    options = "" if order == [gpu.index for gpu in trace.gpus] else f", device_ids={order}"
    where = f"in place of line {spare.site.line}" if spare and spare.site else "before the loop"
    if call.holds_wrapper:
        where = "in place of the wrapper around a part of it"
    return f"# {where}\n{name} = torch.nn.DataParallel({name}{options})"


def _called_as(run: Run, trace: Trace, call: DirectCall) -> str:
    """Calls on one line run from the inside out, so the module's place among them gives its name."""
    site = site_of_call(trace, call.id)
    first = next(span for span in trace.spans if span.call == call.id)
    on_line = [s for s in trace.spans if s.step == first.step and s.site == site and s.phase in ("forward", "apply")]
    place = list(dict.fromkeys(span.call for span in on_line)).index(call.id) if first in on_line else 0
    called = objects_called(statement_at(run, site))
    return ast.unparse(called[min(0 if call.holds_wrapper else place, len(called) - 1)].func) if called else "model"


RULE = Rule("work-outside-wrapper", "memory", check)
