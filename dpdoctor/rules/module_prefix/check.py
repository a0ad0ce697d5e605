"""A state dict's keys differ from the module's only by `module.`."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, with_example
from dpdoctor.record.observations import KeyMismatch
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line

_EXAMPLE = "state = {{{new_key}: value for key, value in state.items()}}"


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
            prose = (
                f"In new checkpoints, save the state dict of the wrapper's `.module`, and load it before wrapping. "
                f"For this one, rename the keys before the load{at(found.site)}."
            )
            yield Diagnosis("error", found.site, message, with_example(prose, _EXAMPLE.format(new_key=_new_key(found))))


def _new_key(found: KeyMismatch) -> str:
    """Return an expression that turns a `key` of the state dict into the module's."""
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
