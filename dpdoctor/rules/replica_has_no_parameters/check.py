"""`parameters()` is called on a replica, where it is empty."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment, with_example
from dpdoctor.record.basics import Site
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.ddp.port import port_code
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes

_DEVICE_EXAMPLE = "device, dtype = inputs.device, self.layer.weight.dtype"
_PENALTY_EXAMPLE = """\
penalty = sum(weight.square().sum() for weight in model.parameters())
loss = model(inputs, targets).mean() + weight_decay * penalty"""


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for inspected in inspected_passes(evidence.run):
        record, crash = inspected.record, inspected.crash
        cause = (
            f"{inspected.module_type}'s weights are plain tensors in its {record.replicas} replicas, so "
            f"`parameters()` is empty there"
        )
        if crash and crash.asked_for_parameters and "StopIteration" in f"{crash.type} {crash.message}":
            message = f"{cause}, and asking for the first raises StopIteration."
            yield Diagnosis(
                "error", crash.site or record.site, message, _first_parameter_fix(evidence, inspected, crash.site)
            )
        elif record.parameters_site is not None:
            message = f"{cause}: a sum over it is 0, and a loop over it never runs."
            prose = f"Move the code{at(record.parameters_site)} out of forward, into the training loop."
            yield Diagnosis("error", record.parameters_site, message, with_example(prose, _PENALTY_EXAMPLE))


def _first_parameter_fix(evidence: Evidence, inspected: InspectedPass, site: Site | None) -> str:
    excerpt = evidence.run.excerpt(site)
    usage = next((usage for usage in evidence.usages if usage.wrapper is inspected.wrapper), None)
    if usage and not (excerpt and "parameters" in excerpt.text):
        prose = "A library makes the call. Use DistributedDataParallel, which has no replicas."
        return f"{comment(prose)}\n{port_code(evidence.run, usage)}"
    prose = f"In the code{at(site)}, take the device from an input, and the dtype from a weight that you name."
    return with_example(prose, _DEVICE_EXAMPLE)


RULE = Rule("replica-has-no-parameters", "correctness", check)
