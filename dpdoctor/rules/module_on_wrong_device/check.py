"""The module, or a tensor, is not on the GPU where the wrapper needs it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dpdoctor.analysis.error_messages import gpus_named, is_device_error
from dpdoctor.analysis.fix_text import at, comment, with_example
from dpdoctor.record.basics import Site
from dpdoctor.record.observations import DroppedMove
from dpdoctor.record.trace import ScriptError, Trace
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.units import format_shape

_MODULE_EXAMPLE = "model.to(model.device_ids[0])"
_TARGETS_EXAMPLE = "loss = criterion(outputs, targets.to(outputs.device))"
_KEEP_COPY_EXAMPLE = "targets = targets.cuda()"

_NOT_ON_SOURCE_DEVICE = re.compile(r"on device cuda:(\d+) \(device_ids\[0]\) but found one of them on device: (\S+)")
_DDP_MODULE_ON_CPU = re.compile(
    r"DistributedDataParallel device_ids .* device_ids \[(\d+)].* module parameters .*'cpu'"
)


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for trace in evidence.run.processes:
        found = _diagnose(trace, trace.error) if trace.error else None
        if found is not None:
            yield found


def _diagnose(trace: Trace, error: ScriptError) -> Diagnosis | None:
    site = Site(error.file, error.line) if error.file and error.line else None
    if match := _NOT_ON_SOURCE_DEVICE.search(error.message):
        source = int(match[1])
        wrapper = next((found for found in reversed(trace.wrappers) if found.devices[:1] == [source]), None)
        message = (
            f"The wrapper copies its module from GPU {source}, the first of its device_ids"
            f"{f' {wrapper.devices}' if wrapper else ''}, but a parameter or buffer is on {match[2]}."
        )
        prose = f"Move the model to GPU {source} once it has all its layers. Send the targets there too."
        return Diagnosis("error", (wrapper and wrapper.site) or site, message, with_example(prose, _MODULE_EXAMPLE))
    if _DDP_MODULE_ON_CPU.search(error.message):
        message = "DistributedDataParallel was given a GPU, but its module is still on the CPU."
        prose = f"Move the module to the GPU in `device_ids` with `.to()`, before it is wrapped{at(site)}."
        return Diagnosis("error", site, message, comment(prose))
    if not trace.wrappers or not is_device_error(error.message):
        return None
    if trace.observations.dropped_move is not None:
        return _diagnose_dropped_move(trace.observations.dropped_move)
    gpus = gpus_named(error.message)
    if len(gpus) != 2 or not trace.calls or " in replica " in error.message:
        return None
    gathered = next((output for output in trace.calls[-1].outputs if output.device in gpus), None)
    if gathered is None or not gathered.device:
        return None
    (other,) = gpus - {gathered.device}
    message = (
        f"The wrapper gathers its output ({format_shape(gathered.shape.sizes)}) on GPU {gathered.device}, and this "
        f"line combines it with a tensor on GPU {other}."
    )
    prose = f"Move the other tensor{at(site)} to the output's GPU."
    return Diagnosis("error", site, message, with_example(prose, _TARGETS_EXAMPLE))


def _diagnose_dropped_move(dropped: DroppedMove) -> Diagnosis:
    message = (
        f"A tensor does not move in place. The copy made here is thrown away, and the tensor "
        f"({format_shape(dropped.shape.sizes)}) is still where it was when the script uses it."
    )
    prose = f"Assign the result of the move{at(dropped.site)}."
    return Diagnosis("error", dropped.site, message, with_example(prose, _KEEP_COPY_EXAMPLE))


RULE = Rule("module-on-wrong-device", "correctness", check)
