"""What a replica stores on `self` is thrown away with the replica."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator

from dpdoctor.analysis.advice.pass_code import PassCode
from dpdoctor.analysis.advice.statements import statement_at
from dpdoctor.record.run import Run
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import inspected_passes
from dpdoctor.strategies.dp.record import LostState, ReplicaObservations


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for each in inspected_passes(evidence.run):
        for lost in each.trace.observations.of(ReplicaObservations).lost_state:
            if lost.wrapper != each.record.wrapper:
                continue
            reader = "every pass starts again from it"
            if lost.read_at is not None:
                reader = f"that is what {os.path.basename(lost.read_at.file)}:{lost.read_at.line} reads"
            message = (
                f"Each of the {each.record.replicas} replicas sets its own `{lost.path}` to {lost.new}, and is then "
                f"thrown away. The original's is still {lost.old}, and {reader}."
            )
            yield Diagnosis("error", lost.site or lost.read_at, message, _fix(each.run, lost, PassCode(each)))


def _fix(run: Run, lost: LostState, code: PassCode) -> str:
    name, statement = lost.path.rpartition(".")[2], statement_at(run, lost.site)
    value = "..."
    if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Attribute):
        value = ast.unparse(statement.value)
    elif isinstance(statement, ast.AugAssign):
        value = ast.unparse(ast.BinOp(statement.target, statement.op, statement.value))
    if lost.is_buffer or (lost.read_at is None and lost.old == lost.new and "tensor" in lost.old):
        register = "" if lost.is_buffer else f"# In __init__:\nself.register_buffer({name!r}, ...)\n"
        return f"{register}# In place, the first GPU's update is kept.\nself.{name}.copy_(({value}).detach())"
    if isinstance(statement, ast.AugAssign) and "tensor" not in lost.new:
        outside = ast.unparse(statement).replace(f"self.{name}", f"{code.wrapper}.module.{lost.path}", 1)
        return f"# Move it out of forward, into the training loop.\n{outside}"
    if lost.read_at is None:
        return (
            f"# Let forward take `{name}` and return it, with its batch first, and keep it in the training loop.\n"
            f"output, {name} = {code.called.removesuffix(')')}, {name})"
        )
    use = f"\n{name} = {name}.mean()" if lost.new == "a scalar tensor" else ""
    return (
        f"# In forward, return it beside the output:\n{name} = {value}\nreturn output, {name}\n"
        f"# In the training loop:\noutput, {name} = {code.called}{use}"
    )


RULE = Rule("state-lost-in-forward", "correctness", check)
