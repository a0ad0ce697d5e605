"""The module, or a tensor, is not on the GPU where the wrapper needs it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from dpdoctor.analysis.advice.names import name_of
from dpdoctor.analysis.advice.statements import statement_at
from dpdoctor.analysis.error_messages import gpus_named, is_device_error
from dpdoctor.record.basics import Site
from dpdoctor.record.observations import DroppedMove
from dpdoctor.record.run import Run
from dpdoctor.record.trace import ScriptError, Trace
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.units import format_shape

_AWAY_FROM_HOME = re.compile(r"on device cuda:(\d+) \(device_ids\[0]\) but found one of them on device: (\S+)")
_RANK_ON_HOST = re.compile(r"DistributedDataParallel device_ids .* device_ids \[(\d+)].* module parameters .*'cpu'")


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for trace in evidence.run.processes:
        found = _diagnose(evidence.run, trace, trace.error) if trace.error else None
        if found is not None:
            yield found


def _diagnose(run: Run, trace: Trace, error: ScriptError) -> Diagnosis | None:
    site = Site(error.file, error.line) if error.file and error.line else None
    if away := _AWAY_FROM_HOME.search(error.message):
        home = int(away[1])
        wrapper = next((found for found in reversed(trace.wrappers) if found.devices[:1] == [home]), None)
        message = (
            f"The wrapper copies its module from GPU {home}, the first of its device_ids"
            f"{f' {wrapper.devices}' if wrapper else ''}, but a parameter or buffer is on {away[2]}."
        )
        fix = f"# Once the model is complete. Send the targets there too.\n{name_of(run, wrapper)}.to('cuda:{home}')"
        return Diagnosis("error", (wrapper and wrapper.site) or site, message, fix)
    if _RANK_ON_HOST.search(error.message):
        message = "DistributedDataParallel was given a GPU, but its module is still on the host."
        return Diagnosis("error", site, message, "# Before wrapping it:\nmodel.to(local_rank)")
    if not trace.wrappers or not is_device_error(error.message):
        return None
    if trace.observations.dropped_move is not None:
        return _dropped(run, trace.observations.dropped_move)
    gpus = gpus_named(error.message)
    if len(gpus) != 2 or not trace.calls or " in replica " in error.message:
        return None
    gathered = next((output for output in trace.calls[-1].outputs if output.device in gpus), None)
    if gathered is None or not gathered.device:
        return None
    (other,) = gpus - {gathered.device}
    message = (
        f"The wrapper gathers its output ({format_shape(gathered.shape.sizes)}) on GPU {gathered.device}, and here "
        f"that meets a tensor on GPU {other}."
    )
    fix = f"# In place of `.cuda()`, for whatever meets the output:\ntargets = targets.to('cuda:{gathered.device}')"
    return Diagnosis("error", site, message, fix)


def _dropped(run: Run, dropped: DroppedMove) -> Diagnosis:
    statement = statement_at(run, dropped.site)
    call = statement.value if isinstance(statement, ast.Expr) else None
    fix = "tensor = tensor.cuda()"
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
        fix = f"{ast.unparse(call.func.value)} = {ast.unparse(call)}"
    message = (
        f"A tensor does not move in place. The copy made here is thrown away, and the tensor "
        f"({format_shape(dropped.shape.sizes)}) is still where it was when the script uses it."
    )
    return Diagnosis("error", dropped.site, message, fix)


RULE = Rule("module-on-wrong-device", "correctness", check)
