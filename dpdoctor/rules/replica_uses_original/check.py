"""A replica uses a tensor or a layer that stayed on the first GPU."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.error_messages import gpus_named, is_device_error
from dpdoctor.analysis.fix_text import at, comment, with_example
from dpdoctor.record.basics import Site
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.rules.repeats import once_a_line
from dpdoctor.strategies.dp.inspected import inspected_passes
from dpdoctor.strategies.dp.record import CrossDeviceRef
from dpdoctor.strategies.dp.split_faults import (
    unsplit_input,
)
from dpdoctor.units import format_shape

_BUFFER_EXAMPLE = 'self.register_buffer("table", table, persistent=False)'
_MOVE_EXAMPLE = "outputs = self.layer(inputs + table.to(inputs.device))"
_SUBMODULE_EXAMPLE = "self.layers = torch.nn.ModuleList(layers)"
_METHOD_EXAMPLE = """\
# In __init__:
self.method_name = "encode"
# In forward:
outputs = getattr(self, self.method_name)(inputs)"""

_CAUSES = {
    "attribute": "`self.{name}`{shape} is a plain tensor, not a buffer, so it is not copied",
    "variable": "`{name}`{shape} belongs to no module, so it is not copied",
    "method": "`self.{name}` is bound to the original module, so it runs the original's layers",
    "module": "A {name} is reached by a variable or a plain container, not as a submodule, so it is not copied",
    "device": "`{name}` names the same GPU in every replica",
}


@once_a_line
def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for inspected in inspected_passes(evidence.run):
        record, crash = inspected.record, inspected.crash
        if record.stray is not None and record.failure is None:
            site = record.stray.site or record.site
            message = f"{_cause(record.stray)}. All {record.replicas} replicas do that work on one GPU."
            yield Diagnosis("warning", site, message, _fix(record.stray, site))
        if crash is None or crash.phase != "apply" or not is_device_error(crash.message) or unsplit_input(inspected):
            continue
        # A tensor left on the CPU would fail on one GPU too.
        gpus = sorted(gpus_named(crash.message))
        if len(gpus) < 2 and crash.replicas == list(range(record.replicas)):
            continue
        devices = f"GPU {gpus[0]} and GPU {gpus[1]}" if len(gpus) > 1 else "two GPUs"
        site = (crash.stray and crash.stray.site) or crash.site or record.site
        message = f"{_cause(crash.stray)}. Replica {min(crash.replicas, default=1)} mixed tensors on {devices}."
        yield Diagnosis("error", site, message, _fix(crash.stray, site))


def _cause(ref: CrossDeviceRef | None) -> str:
    if ref is None:
        return "The module puts a tensor on a fixed GPU, or shares one among its replicas"
    shape = f" ({format_shape(ref.shape.sizes)})" if ref.shape else ""
    return _CAUSES[ref.kind].format(name=ref.name, shape=shape)


def _fix(ref: CrossDeviceRef | None, site: Site | None) -> str:
    if ref is None or ref.kind == "variable":
        what = f"`{ref.name}`" if ref else "the tensor"
        return with_example(f"Move {what} to an input's device where it is used{at(site)}.", _MOVE_EXAMPLE)
    if ref.kind == "device":
        return with_example(f"Use an input's device in place of `{ref.name}`{at(site)}.", _MOVE_EXAMPLE)
    if ref.kind == "attribute":
        return with_example(f"Register `self.{ref.name}` as a buffer, where it is now assigned.", _BUFFER_EXAMPLE)
    if ref.kind == "module":
        prose = f"Make the {ref.name} a submodule: assign it to an attribute, or keep it in a ModuleList or ModuleDict."
        return with_example(prose, _SUBMODULE_EXAMPLE)
    if ref.method is None or ref.name == "forward":
        return comment(f"Define `{ref.name}` as a method of the class, so that its `self` is the replica.")
    prose = f"Store the name of `{ref.method}` in place of `self.{ref.name}`, and look the method up{at(site)}."
    return with_example(prose, _METHOD_EXAMPLE)


RULE = Rule("replica-uses-original", "correctness", check)
