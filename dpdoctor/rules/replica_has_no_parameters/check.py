"""`parameters()` is called on a replica, where it is empty."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dpdoctor.analysis.advice.names import submodule
from dpdoctor.analysis.advice.pass_code import PassCode
from dpdoctor.analysis.advice.statements import source_at
from dpdoctor.record.basics import Site
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.ddp.port import launch_comment
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes

_FIRST_PARAMETER = re.compile(r"next\((iter\()?[\w.]+\.parameters\(\)(?(1)\))\)|list\([\w.]+\.parameters\(\)\)\[0]")


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for each in inspected_passes(evidence.run):
        crash, site = each.crash, each.record.parameters_site
        tensors = f"{each.module_type}'s weights are plain tensors in its {each.record.replicas} replicas"
        if crash and crash.asked_for_parameters and "StopIteration" in f"{crash.type} {crash.message}":
            message = f"{tensors}, so `parameters()` is empty there, and asking for the first raises StopIteration."
            yield Diagnosis("error", crash.site or each.record.site, message, _fix(each, crash.site, wants_one=True))
        elif site is not None:
            message = f"{tensors}, so `parameters()` is empty there: a sum over it is 0, and a loop over it never runs."
            yield Diagnosis("error", site, message, _fix(each, site, wants_one=False))


def _fix(each: InspectedPass, site: Site | None, wants_one: bool) -> str:
    code, source = PassCode(each), source_at(each.run, site) or ""
    if _FIRST_PARAMETER.search(source):
        floats = [tensor for tensor in each.record.tensors if "float" in tensor.shape.dtype]
        if ".dtype" in source and not floats:
            layer = submodule("self", each.wrapper.layers[0].path if each.wrapper and each.wrapper.layers else "")
            return f"# Name one weight. A replica still has those.\ndtype = {layer}.weight.dtype"
        tensor = code.name_inside(floats[0].path) if floats else code.first_input
        return "# An input is on the replica's GPU.\n" + _FIRST_PARAMETER.sub(lambda _: tensor, source)
    if wants_one:
        return "# A library asks for it here. With one process a GPU there are no replicas:\n" + launch_comment(
            each.run, each.record.replicas
        )
    outside = re.sub(r"\bself\.", lambda _: f"{code.wrapper}.module.", source).replace("return ", "penalty = ")
    outside = outside or f"penalty = sum(p.square().sum() for p in {code.wrapper}.parameters())"
    return f"# Move it out of forward, into the training loop.\n{outside}"


RULE = Rule("replica-has-no-parameters", "correctness", check)
