"""The script looks on the wrapper for an attribute of the module inside it."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.record.observations import HiddenAttribute
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for trace in evidence.run.processes:
        for hidden in trace.observations.hidden_attributes:
            if hidden.assigned:
                message = (
                    f"This sets `{hidden.name}` on the {hidden.wrapper_type}. The {hidden.module_type} inside it has "
                    f"its own `{hidden.name}`, which is the one that `forward` uses, and that does not change."
                )
                yield Diagnosis("warning", hidden.site, message, _fix(hidden))
            elif trace.error is not None:
                message = (
                    f"`{hidden.name}` belongs to the {hidden.module_type} inside the {hidden.wrapper_type}, which "
                    f"passes on only the call to `forward`."
                )
                yield Diagnosis("error", hidden.site, message, _fix(hidden))


def _fix(hidden: HiddenAttribute) -> str:
    if hidden.name.startswith("__"):
        return comment(f"Use the wrapper's `.module`{at(hidden.site)}, in place of the wrapper.")
    prose = f"Write `.module.{hidden.name}` for the wrapper's `.{hidden.name}`{at(hidden.site)}."
    if hidden.is_method:
        prose += (
            " That bypasses the wrapper, so if the method computes the training pass, call it from forward instead."
        )
    return comment(prose)


RULE = Rule("wrapper-hides-attribute", "correctness", check)
