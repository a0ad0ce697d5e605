"""A large output is gathered on one GPU, and the loss does not use it."""

from __future__ import annotations

import re
from collections.abc import Iterator

import pandas as pd

from dpdoctor.analysis.fix_text import comment
from dpdoctor.analysis.memory.growth import kept_rows, leaks
from dpdoctor.analysis.timeline import Blocks, Change
from dpdoctor.analysis.usage import Usage, gathered_rows, is_trained
from dpdoctor.record.trace import Call, Transfer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.units import MIB, format_shape, format_size

_MAX_PATHS = 3
_PLAIN_KEY = re.compile(r"[0-9]+|'\w+'")

EXAMPLE = """\
def drop_unused(module, args, output):
    if module.training:
        output = list(output) if isinstance(output, tuple) else output
        for key in [{keys}]:
            output[key] = None
    return output

net.register_forward_hook(drop_unused)"""


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for usage in evidence.usages:
        unused = _unused(evidence.timeline.blocks, usage)
        if not unused:
            continue
        what_if = _not_gathered(usage, {output.path for output in unused})
        severity = evidence.memory_severity(evidence.timeline.saving(what_if))
        if severity is None:
            continue
        largest = max(unused, key=lambda output: output.bytes)
        others = f", with {len(unused) - 1} more" if len(unused) > 1 else ""
        message = (
            f"`output{largest.path}` ({format_shape(largest.shape.sizes)}, {format_size(largest.bytes)}{others}) is "
            f"gathered on {evidence.gpu(usage, largest.device or 0)} in every step and gets no gradient. The loss does "
            "not need it there."
        )
        yield Diagnosis(severity, usage.typical.site, message, _fix(usage, unused), what_if, usage=usage)


def _unused(blocks: Blocks, usage: Usage) -> list[Transfer]:
    call = usage.typical
    needed = {output.path for other in usage.calls for output in other.outputs if output.got_gradient}
    large = [o for o in call.outputs if o.path not in needed and o.device is not None and o.bytes >= MIB // 4]
    if not (large and is_trained(call)):
        return []
    passed_on = {(tensor.shape, tensor.device) for other in usage.trace.calls for tensor in other.inputs}
    wanted = blocks["saved_by_loss"] | kept_rows(blocks, leaks(blocks, usage.process, usage.trace)).notna()
    # Beside a loss that is outside, an output that could have no gradient may be its target or mask.
    loss_is_inside = sum(output.bytes for output in call.outputs if output.got_gradient) < MIB // 4
    return [
        output
        for output in large
        if (loss_is_inside or (output.requires_grad and (output.shape, output.device) not in passed_on))
        and not _is_carried_over(usage, output)
        and not (gathered_rows(blocks, usage, call, [output]) & wanted).any()
    ]


def _is_carried_over(usage: Usage, output: Transfer) -> bool:
    """An RNN's state or a transformer's memory goes back in with the next batch."""
    made_before = {(tensor.shape, tensor.device) for tensor in usage.calls[-1].inputs[1:]}
    return (output.shape, output.device) in made_before


def _rows(blocks: Blocks, usage: Usage, call: Call, paths: set[str]) -> pd.Series[bool]:
    return gathered_rows(blocks, usage, call, [output for output in call.outputs if output.path in paths])


def _not_gathered(usage: Usage, paths: set[str]) -> Change:
    def change(blocks: Blocks) -> Blocks:
        for call in filter(is_trained, usage.calls):
            blocks = blocks[~_rows(blocks, usage, call, paths)]
        return blocks

    return change


def _key(output: Transfer) -> str:
    """The first subscript of its path, without the brackets."""
    return re.sub(r"^\[(.*?)\](\[.*)?$", r"\1", output.path)


def _fix(usage: Usage, unused: list[Transfer]) -> str:
    paths = ", ".join(f"output{output.path}" for output in unused[:_MAX_PATHS]) + " and so on" * (
        len(unused) > _MAX_PATHS
    )
    prose = (
        f"In training, have {usage.wrapper.module_type}.forward return None for {paths}. If the script reads it, as "
        "for a metric or a log, do that work in forward and return only the result."
    )
    needed = {_key(output) for output in usage.typical.outputs if output.got_gradient}
    keys = [key for key in dict.fromkeys(map(_key, unused)) if key not in needed and _PLAIN_KEY.fullmatch(key)]
    if not keys or usage.typical.training is False:
        return comment(prose)
    prose += " Where nothing reads it, and the wrapped module `net` returns a plain tuple or a dict, a hook will do:"
    return f"{comment(prose)}\n{EXAMPLE.format(keys=', '.join(keys))}"


RULE = Rule("unused-gathered-output", "memory", check)
