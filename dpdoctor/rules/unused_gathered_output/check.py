"""A large output is gathered on one GPU, and the loss does not use it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

import pandas as pd

from dpdoctor.analysis.advice.names import wrapper_name
from dpdoctor.analysis.advice.statements import lines_reading, statement_at
from dpdoctor.analysis.memory.growth import kept_rows, leaks
from dpdoctor.analysis.timeline import Blocks, Change
from dpdoctor.analysis.usage import Usage, gathered_rows, is_trained, under_trainer
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Call, Transfer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.units import MIB, format_shape, format_size


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for usage in evidence.usages:
        unused = _unused(evidence.timeline.blocks, usage)
        if not unused:
            continue
        cure = _not_gathered(usage, {output.path for output in unused})
        severity = evidence.memory_severity(evidence.timeline.saving(cure))
        if severity is None:
            continue
        largest = max(unused, key=lambda output: output.bytes)
        name = _variable(evidence.run, usage, largest) or f"output{largest.path}"
        others = f", with {len(unused) - 1} more" if len(unused) > 1 else ""
        message = (
            f"`{name}` ({format_shape(largest.shape.sizes)}, {format_size(largest.bytes)}{others}) is gathered on "
            f"{evidence.gpu(usage, largest.device or 0)} in every step and gets no gradient. The loss does not need it "
            "there."
        )
        yield Diagnosis(severity, usage.typical.site, message, _fix(evidence.run, usage, unused), cure, usage=usage)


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


def _variable(run: Run, usage: Usage, output: Transfer) -> str | None:
    match statement_at(run, usage.typical.site):
        case ast.Assign(targets=[ast.Tuple(elts=targets)]) if _key(output).isdigit():
            name = ast.unparse(targets[min(int(_key(output)), len(targets) - 1)])
            return name if name.isidentifier() and name != "_" else None
    return None


def _fix(run: Run, usage: Usage, unused: list[Transfer]) -> str:
    needed = {_key(output) for output in usage.typical.outputs if output.got_gradient}
    keys = list(dict.fromkeys(_key(output) for output in unused if _key(output) not in needed))
    paths = ", ".join(f"output{path}" for path in [f"[{key}]" for key in keys] or [unused[0].path])
    lines = [f"# In {usage.wrapper.module_type}.forward, return None for {paths}."]
    variables = {name for output in unused if (name := _variable(run, usage, output))}
    if readers := lines_reading(run, usage.typical.site, variables):
        return (
            f"# Line {readers[0]} reads {', '.join(sorted(variables))}. Do that work in "
            f"{usage.wrapper.module_type}.forward,\n# and return only its result, such as:\n"
            f"{min(variables)}.detach().argmax(-1)"
        )
    if not keys:
        return lines[0]
    model = "trainer.model" if under_trainer(usage.trace) else f"{wrapper_name(run, usage)}.module"
    is_sequence = keys[0].isdigit()
    return "\n".join([
        *lines,
        "# Or, without changing the class:",
        "def drop_unused(module, args, output):",
        "    if module.training:" if usage.typical.training is not False else "    if torch.is_grad_enabled():",
        *(["        output = list(output)"] if is_sequence else []),
        f"        {' = '.join(f'output[{key}]' for key in keys)} = None",
        "    return output",
        f"{model}.register_forward_hook(drop_unused)",
    ])  # fmt: skip


RULE = Rule("unused-gathered-output", "memory", check)
