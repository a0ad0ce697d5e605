"""A module runs on the whole batch on one GPU."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.timeline import Blocks
from dpdoctor.analysis.usage import site_of_call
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

EXAMPLE = "net = torch.nn.DataParallel(net, device_ids={devices})"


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
    first, what_if = calls[0], wrapped(trace, calls, devices)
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
        message += f" A wrapper is built around it at {spare.site.file}:{spare.site.line}, and never called."
    message += (
        f" Split among {len(devices)} GPUs, the highest peak would be {format_size(max(timeline.peaks(what_if)))}"
    )
    message += "." if saving(calls) > 0 else ", which is no lower: only speed could gain."
    fix = _fix(trace, calls, devices)
    yield Diagnosis(severity or "note", site_of_call(trace, first.id), message, fix, what_if)


def _candidates(blocks: Blocks, trace: Trace) -> list[DirectCall]:
    """Those with the most activations first."""
    if blocks.loc[blocks["category"] == "parameter", "device"].nunique() > 1:
        # The script places its layers itself.
        return []
    made = blocks[(blocks["phase"] == "forward") & (blocks["category"] == "activation")].groupby("call")["size"].sum()
    steps = max(trace.hooked_steps, 1)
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


def _fix(trace: Trace, calls: list[DirectCall], devices: list[int]) -> str:
    home = calls[0].device
    prose = " ".join(dict.fromkeys(_instruction(trace, call) for call in calls)) + (
        " This applies to a module that treats each sample on its own. Its attributes move to `.module`, and its "
        "checkpoint keys gain that prefix. For a module `net`, before the loop:"
    )
    return f"{comment(prose)}\n{EXAMPLE.format(devices=[home, *(device for device in devices if device != home)])}"


def _instruction(trace: Trace, call: DirectCall) -> str:
    module = f"the {call.module_type} that is called{at(site_of_call(trace, call.id))}"
    if spare := _never_called(trace, call):
        return f"Call the wrapper{at(spare.site)} in place of {module}, and do not wrap it twice."
    return f"Wrap {module}{', and take out the wrapper around a part of it' if call.holds_wrapper else ''}."


RULE = Rule("work-outside-wrapper", "memory", check)
