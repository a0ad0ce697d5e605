"""The script asks for bfloat16, and the replicas compute in float16."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import comment, with_example
from dpdoctor.analysis.usage import under_trainer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.ddp.port import launch_comment
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes

_EXAMPLE = """\
def forward(self, inputs):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        ..."""


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    reported = set()
    for inspected in inspected_passes(evidence.run):
        record = inspected.record
        if record.float16_layer is None or record.wrapper in reported:
            continue
        reported.add(record.wrapper)
        message = (
            f"The wrapper is called under autocast to bfloat16, but its {record.replicas} replicas run in threads "
            f"that do not inherit the dtype: {record.float16_layer} computed in float16, which overflows above "
            f"65,504 and needs a gradient scaler."
        )
        yield Diagnosis("error", record.site, message, _fix(inspected))


def _fix(inspected: InspectedPass) -> str:
    if under_trainer(inspected.trace):
        prose = "Under torchrun, Trainer uses no DataParallel, and bf16=True takes effect. Launch with:"
        return f"{comment(prose)}\n{launch_comment(inspected.run, inspected.record.replicas)}"
    return with_example(
        f"Enter autocast inside {inspected.forward_name}, which runs in the replica's thread. If the class is a "
        f"library's, do so in a subclass.",
        _EXAMPLE,
    )


RULE = Rule("autocast-dtype-lost", "correctness", check)
