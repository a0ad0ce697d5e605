"""A state dict's keys differ from the module's only by `module.`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from dpdoctor.analysis.advice.statements import call_named, statement_or_head_at, unparsed
from dpdoctor.record.observations import KeyMismatch
from dpdoctor.record.run import Run
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for trace in evidence.run.processes:
        for found in trace.observations.key_mismatches:
            if found.raised and not (trace.error and "loading state_dict" in trace.error.message):
                continue
            outcome = (
                "so the load fails" if found.raised else "so strict=False skips them, and they keep their old values"
            )
            message = (
                f"{found.mismatched} of the module's {found.keys} tensors are in the state dict under another name, "
                f"such as `{found.given}` for `{found.wanted}`, {outcome}. A wrapper puts `module.` before its keys."
            )
            yield Diagnosis("error", found.site, message, _fix(evidence.run, found))


def _fix(run: Run, found: KeyMismatch) -> str:
    key = _renaming(found)
    statement = statement_or_head_at(run, found.site)
    call = call_named(statement, "load_state_dict")
    advice = "# From now on, save the wrapper's .module.state_dict(), and load before wrapping."
    if statement is None or call is None or not call.args:
        return f"state = {{{key}: value for key, value in state.items()}}\n{advice}"
    state = ast.unparse(call.args[0])
    call.args[0] = ast.Name("renamed")
    return f"renamed = {{{key}: value for key, value in {state}.items()}}\n{unparsed(statement)}\n{advice}"


def _renaming(found: KeyMismatch) -> str:
    """An expression that turns a `key` of the state dict into the module's."""
    if found.given.endswith(f".{found.wanted}"):
        return f"key.removeprefix({found.given.removesuffix(found.wanted)!r})"
    if found.wanted.endswith(f".{found.given}"):
        return f"{found.wanted.removesuffix(found.given)!r} + key"
    if found.given.replace(".module.", ".", 1) == found.wanted:
        return "key.replace('.module.', '.', 1)"
    given, wanted = found.given.split("."), found.wanted.split(".")
    while min(len(given), len(wanted)) > 1 and given[-1] == wanted[-1]:
        del given[-1], wanted[-1]
    return f"key.replace({'.'.join(given) + '.'!r}, {'.'.join(wanted) + '.'!r}, 1)"


RULE = Rule("module-prefix", "correctness", check)
