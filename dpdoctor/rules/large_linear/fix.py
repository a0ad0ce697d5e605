"""Splits only one part of the model among the GPUs. The wrapper stays, so checkpoints keep their keys."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.analysis.batch import batch_of, rows_of
from dpdoctor.analysis.usage import Usage
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.doubts import Doubts
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.flow import Place
from dpdoctor.codemod.syntax.source import NoPatch, last_name, walk
from dpdoctor.codemod.wrapping import construction
from dpdoctor.rules.engine import evidence_of
from dpdoctor.rules.large_linear.check import best_left_out, holder_of
from dpdoctor.strategies.dp.speed import left_out
from dpdoctor.strategies.dp.speed.step import Step

_SUBCLASS = '''\
class {name}({base}):
    """Splits only `{part}` among the GPUs. The other layers cost more to copy than to run on one."""

    def forward(self, *args, **kwargs):
        if len(self.device_ids) < 2 or type(self.module).__name__ != {kind}:
            return super().forward(*args, **kwargs)
        {part} = self.module.{part}
        self.module.{part} = {base}({part}, self.device_ids)
        try:
            return {nn}.parallel.data_parallel(self.module, args, self.device_ids[:1], module_kwargs=kwargs)
        finally:
            self.module.{part} = {part}
'''


def patches(case: Case) -> Iterator[Patch]:
    evidence, built = evidence_of(case.run), construction(case, case.site)
    usage = next(found for found in evidence.usages if found.wrapper.site == case.site)
    if built is None or not built[0].imported_name(built[1].func).startswith("torch."):
        raise NoPatch("The script does not build this wrapper itself, from torch's class.")
    source, call = built
    if usage.wrapper.dim or usage.wrapper.output_device not in (None, usage.wrapper.devices[0]):
        raise NoPatch("The wrapper splits another dimension than the first, or gathers on another GPU.")
    part, edit = _part(evidence.step, usage), Edit(source)
    name = edit.name(f"{part.title().replace('_', '')}DataParallel")
    kind, nn = edit.literal(usage.wrapper.module_type), edit.library("torch.nn")
    base = f"{nn}.DataParallel"
    if part in ("self", "args", "kwargs", "type", "len", "super", nn.partition(".")[0]):
        raise NoPatch(f"The patch needs the name `{part}` for itself.")
    edit.define(cst.parse_statement(_SUBCLASS.format(name=name, base=base, part=part, kind=kind, nn=nn)), call)
    edit.replace(call.func, name)
    yield Patch(
        f"Only `{part}` is split among the GPUs. Checkpoints keep their keys, and dropout after it draws other masks.",
        edit.result(),
        usage.typical.step,
        lambda coverage: _doubts(case, usage, part, coverage),
        changes_statistics=True,
    )


def _part(step: Step | None, usage: Usage) -> str:
    """Return the name of the submodule to split, if the rest computes the same on the whole batch."""
    group = best_left_out(step, usage) if step else None
    part = holder_of(left_out.rest_of(left_out.running_layers(usage), group), group) if group else None
    if part is None or not part.isidentifier():
        raise NoPatch("No one attribute of the model holds all the layers that are worth splitting.")
    for layer in (layer for layer in usage.wrapper.layers if not f"{layer.path}.".startswith(f"{part}.")):
        if layer.buffer_bytes and layer.path:
            raise NoPatch(f"{layer.type} `{layer.path}` keeps statistics, and would see the whole batch.")
        if layer.parameter_bytes and not layer.calls:
            raise NoPatch(f"`{layer.path}` did not run. It would get no gradient, where now it gets one of zeros.")
    batch = batch_of(usage.typical)
    if batch is None or any(output.shape.sizes[:1] != (rows_of(batch),) for output in usage.typical.outputs):
        raise NoPatch("The model returns something for each GPU, such as a loss, and not a row for each sample.")
    return part


def _doubts(case: Case, usage: Usage, part: str, coverage: Coverage) -> Iterator[str]:
    judge, methods = Doubts(case.sources, coverage), list[Place]()
    for source in case.sources:
        for kind in walk(source.module, cst.ClassDef):
            if kind.name.value == usage.wrapper.module_type:
                methods += ((source, found) for found in walk(kind, cst.FunctionDef) if found.name.value == "forward")
        for test in walk(source.module, cst.Comparison):
            named = [*map(last_name, walk(test, cst.Name)), *(text.raw_value for text in walk(test, cst.SimpleString))]
            if "DataParallel" in named and "isinstance" not in named:
                yield f"{source.where(test)} asks for the wrapper's exact class, which the patch changes."
    # What runs inside the part is split as before.
    calls = [(source, call) for source, method in methods for call in walk(method, cst.Call)]
    outside = [*methods, *(f for place in calls if last_name(place[1]) != part for f in coverage.callees(*place))]
    yield from judge.unrun(outside, "with the patch it would run on the whole batch")
    for source, function in outside:
        for node in walk(function, cst.Attribute):
            if node.attr.value == part and getattr(source.parent(node), "func", None) is not node:
                yield f"{source.where(node)} does more with `{part}` than call it, and the patch wraps it."
            elif source.is_stored(node):
                yield f"{source.where(node)} stores a value that is lost with a replica, and with the patch would last."
