"""The script trains through `.module`, and does not call the wrapper."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, with_example
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.bypass import bypass_of
from dpdoctor.units import counted, format_shape

_EXAMPLE = """\
def forward(self, inputs, method=None):
    if method is not None:
        return getattr(self, method)(inputs)
    ...
# In the training loop:
outputs = model(inputs, "encode")"""


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for trace in evidence.run.processes:
        for wrapper in trace.wrappers:
            use = bypass_of(trace, wrapper)
            if use is None:
                continue
            prose = (
                f"Call the wrapper{at(use.site)}, not the {wrapper.module_type} inside it. To reach a method other "
                f"than forward, let forward call it."
            )
            fix = with_example(prose, _EXAMPLE)
            steps = f"{min(use.steps, trace.hooked_steps)} of {counted(trace.hooked_steps, 'step')}"
            message = f"In {steps}, {wrapper.module_type} was trained without a call to its {wrapper.kind}. "
            if wrapper.kind == "DistributedDataParallel":
                message += "The gradients are never averaged, so each rank trains a different model."
                yield Diagnosis("error", use.site, message, fix)
                continue
            batch = f" ({format_shape(use.shape.sizes)})" if use.shape else ""
            message += f"One GPU computes the whole batch{batch}, and the other {len(wrapper.devices) - 1} do nothing."
            yield Diagnosis("warning", use.site, message, fix)


RULE = Rule("wrapper-bypassed", "correctness", check)
