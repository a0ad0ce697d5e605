"""A replica reaches something that stayed on the first GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dpdoctor.analysis.advice.pass_code import PassCode
from dpdoctor.analysis.advice.statements import source_at
from dpdoctor.analysis.error_messages import gpus_named, is_device_error
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import InspectedPass, inspected_passes
from dpdoctor.strategies.dp.record import CrossDeviceRef
from dpdoctor.strategies.dp.split_faults import unsplit_input
from dpdoctor.units import format_shape

_CAUSES = {
    "attribute": "`self.{name}`{shape} is a plain tensor, not a buffer, so it is not copied",
    "variable": "`{name}`{shape} belongs to no module, so it is not copied",
    "method": "`self.{name}` is bound to the original module, so it runs the original's layers",
    "module": "A {name} is reached by a variable or a plain container, not as a submodule, so it is not copied",
    "device": "`{name}` names the same GPU in every replica",
}


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for each in inspected_passes(evidence.run):
        crash, stray = each.crash, each.record.stray
        if crash is None and stray is not None and each.record.failure is None:
            message = f"{_cause(stray)}. All {each.record.replicas} replicas do that work on one GPU."
            yield Diagnosis("warning", stray.site or each.record.site, message, _fix(each, stray))
        if crash is None or crash.phase != "apply" or not is_device_error(crash.message) or unsplit_input(each):
            continue
        # A tensor left on the host would fail on one GPU too.
        gpus = sorted(gpus_named(crash.message))
        if len(gpus) < 2 and crash.replicas == list(range(each.record.replicas)):
            continue
        stray = crash.stray
        met = f"GPU {gpus[0]}'s tensors met GPU {gpus[1]}'s" if len(gpus) > 1 else "tensors of two GPUs met"
        cause = _cause(stray) if stray else "The module puts a tensor on a fixed GPU, or shares one among its replicas"
        site = (stray and stray.site) or crash.site or each.record.site
        yield Diagnosis(
            "error", site, f"{cause}. In replica {min(crash.replicas, default=1)}, {met}.", _fix(each, stray)
        )


def _cause(stray: CrossDeviceRef) -> str:
    shape = f" ({format_shape(stray.shape.sizes)})" if stray.shape else ""
    return _CAUSES[stray.kind].format(name=stray.name, shape=shape)


def _fix(each: InspectedPass, stray: CrossDeviceRef | None) -> str:
    device = f"{PassCode(each).first_input}.device"
    if stray is None:
        return f"# Take the device from an input.\ntensor = tensor.to({device})"
    name, source = stray.name, source_at(each.run, stray.site) or ""

    def changed(old: str, new: str, otherwise: str) -> str:
        result, times = re.subn(rf"(?<![\w.]){re.escape(old)}\b(?!=)", lambda _: new, source)
        return result if times else otherwise

    if stray.kind == "attribute":
        return (
            f"# In __init__, in place of `self.{name} = ...`:\nself.register_buffer({name!r}, {name}, persistent=False)"
        )
    if stray.kind == "variable":
        return changed(name, f"{name}.to({device})", f"{name}.to({device})")
    if stray.kind == "device":
        return "# Take the device from an input.\n" + changed(name, device, f"device = {device}")
    if stray.kind == "module":
        return (
            f"# Make the {name} an attribute of the module. For a list of layers:\nself.layers = nn.ModuleList(layers)"
        )
    if stray.method is None or name == "forward":
        return f"# Define it in the class, so that `self` is the replica.\ndef {name}(self, x): ..."
    lookup = f"getattr(self, self.{name}_name)"
    return (
        f"# In __init__, keep the method's name:\nself.{name}_name = {stray.method!r}\n"
        f"# In forward:\n{changed(f'self.{name}', lookup, f'{lookup}(...)')}"
    )


RULE = Rule("replica-uses-original", "correctness", check)
