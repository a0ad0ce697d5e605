"""The script asks for bfloat16, and the replicas compute in float16."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from dpdoctor.analysis.advice.statements import calls_in, statement_at
from dpdoctor.analysis.usage import under_trainer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.ddp.port import launch_comment
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    reported = set()
    for each in inspected_passes(evidence.run):
        if each.record.float16_layer is None or each.record.wrapper in reported:
            continue
        reported.add(each.record.wrapper)
        message = (
            f"The wrapper is called under autocast to bfloat16, but its {each.record.replicas} replicas run in threads "
            f"that do not inherit the type: {each.record.float16_layer} computed in float16, which overflows above "
            f"65,504 and needs a gradient scaler."
        )
        yield Diagnosis("error", each.record.site, message, _fix(each))


def _fix(each: InspectedPass) -> str:
    if under_trainer(each.trace):
        return "# With one process a GPU, the Trainer uses no DataParallel, and bf16=True holds:\n" + launch_comment(
            each.run, each.record.replicas
        )
    kind = each.module_type
    statement = statement_at(each.run, each.wrapper.site if each.wrapper else None)
    built = next((call for call in calls_in(statement) if ast.unparse(call.func).split(".")[-1] == kind), None)
    base = ast.unparse(built.func) if built else "nn.Sequential" if kind == "Sequential" else kind
    use = f"# Build a Bfloat16{kind} in its place, or put the `with` in your own forward."
    if built is not None and statement is not None:
        built.func = ast.Name(f"Bfloat16{kind}")
        use = ast.unparse(statement)
    return (
        f"class Bfloat16{kind}({base}):\n"
        "    def forward(self, *args, **kwargs):\n"
        '        with torch.autocast("cuda", dtype=torch.bfloat16):\n'
        f"            return super().forward(*args, **kwargs)\n\n{use}"
    )


RULE = Rule("autocast-dtype-lost", "correctness", check)
