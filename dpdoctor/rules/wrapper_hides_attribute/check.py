"""The wrapper does not have its module's attributes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dpdoctor.analysis.advice.names import name_of
from dpdoctor.analysis.advice.statements import source_at
from dpdoctor.record.observations import HiddenAttribute
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Trace
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for trace in evidence.run.processes:
        for hidden in trace.observations.hidden_attributes:
            fix = _fix(evidence.run, trace, hidden)
            if hidden.assigned:
                message = (
                    f"This sets `{hidden.name}` on the {hidden.wrapper_type}. The {hidden.module_type} inside it has "
                    f"its own `{hidden.name}`, which is the one that `forward` uses, and that does not change."
                )
                yield Diagnosis("warning", hidden.site, message, fix)
            elif trace.error is not None:
                message = (
                    f"`{hidden.name}` belongs to the {hidden.module_type} inside the {hidden.wrapper_type}, which "
                    f"passes on nothing but the call to `forward`."
                )
                yield Diagnosis("error", hidden.site, message, fix)


def _fix(run: Run, trace: Trace, hidden: HiddenAttribute) -> str:
    wrapper = next((found for found in trace.wrappers if found.module_type == hidden.module_type), None)
    name, source = name_of(run, wrapper), source_at(run, hidden.site) or ""
    if hidden.name.startswith("__"):
        line, times = re.subn(rf"(?<![\w.]){re.escape(name)}(?![\w.(])", lambda _: f"{name}.module", source)
        return line if times else f"{name}.module"
    # Where several things have the attribute, the wrapper's own name tells which is meant.
    owner = name if f"{name}.{hidden.name}" in source else ""
    line, times = re.subn(
        rf"{re.escape(owner)}\.{hidden.name}\b", lambda _: f"{owner}.module.{hidden.name}", source, count=1
    )
    fix = line if times else f"{name}.module.{hidden.name}"
    if hidden.is_method:
        fix += "\n# This bypasses the wrapper. If it is the training pass, call it from forward instead."
    return fix


RULE = Rule("wrapper-hides-attribute", "correctness", check)
