"""Training goes round the wrapper, through `.module`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from dpdoctor.analysis.advice.names import name_of
from dpdoctor.analysis.advice.statements import calls_in, statement_or_head_at, unparsed
from dpdoctor.record.observations import DirectUse
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Wrapper
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.bypass import bypass_of
from dpdoctor.units import counted, format_shape


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for trace in evidence.run.processes:
        for wrapper in trace.wrappers:
            use = bypass_of(trace, wrapper)
            if use is None:
                continue
            fix = _fix(evidence.run, wrapper, use)
            steps = f"{min(use.steps, trace.steps)} of {counted(trace.steps, 'step')}"
            message = f"In {steps}, {wrapper.module_type} was trained without a call to its {wrapper.kind}. "
            if wrapper.kind == "DistributedDataParallel":
                message += "The gradients are never averaged, so each rank trains a different model."
                yield Diagnosis("error", use.site, message, fix)
                continue
            batch = f" ({format_shape(use.shape.sizes)})" if use.shape else ""
            message += f"One GPU computes the whole batch{batch}, and the other {len(wrapper.devices) - 1} do nothing."
            yield Diagnosis("warning", use.site, message, fix)


def _fix(run: Run, wrapper: Wrapper, use: DirectUse) -> str:
    statement, name = statement_or_head_at(run, use.site), name_of(run, wrapper)
    call = next((call for call in calls_in(statement) if "module" in ast.unparse(call.func).split(".")), None)
    if statement is None or call is None:
        return f"# Call the wrapper, not the module inside it.\noutput = {name}(...)"
    name, _, method = ast.unparse(call.func).partition(".module")
    call.func, method = ast.Name(name), method.lstrip(".")
    if method in ("", "forward"):
        return unparsed(statement)
    call.keywords.append(ast.keyword("method", ast.Constant(method)))
    line = unparsed(statement)
    if "loss" in method and wrapper.kind != "DistributedDataParallel":
        line = line.replace(ast.unparse(call), f"{ast.unparse(call)}.mean()")
    find = "self.get_submodule(method)" if "." in method else "getattr(self, method)"
    return (
        f"# In {wrapper.module_type}, rename forward to predict, and add:\n"
        f"def forward(self, *args, method='predict', **kwargs):\n    return {find}(*args, **kwargs)\n"
        f"# In the training loop:\n{line}"
    )


RULE = Rule("wrapper-bypassed", "correctness", check)
