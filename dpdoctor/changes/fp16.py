"""Mixed precision in float16, with a gradient scaler, for GPUs that have no bfloat16."""

from __future__ import annotations

from dataclasses import dataclass

import libcst as cst

from dpdoctor.analysis.timeline import Change
from dpdoctor.changes import estimates
from dpdoctor.changes.autocast import backward_on, check_full_precision, put_under_autocast
from dpdoctor.changes.base import SourceChange
from dpdoctor.changes.statements import line_of, set_up_place
from dpdoctor.changes.training import backward_calls, loop_owner, step_calls
from dpdoctor.codemod.arguments import set_arguments, settings_call, settings_calls
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.syntax.editing import Edit, Edits, unused_name
from dpdoctor.codemod.syntax.source import NoPatch, Source, last_name, root_of, walk
from dpdoctor.record.basics import Framework

_SETTINGS: dict[Framework, tuple[str, str | bool]] = {
    "trainer": ("fp16", True),
    "lightning": ("precision", "16-mixed"),
    "fabric": ("precision", "16-mixed"),
    "accelerate": ("mixed_precision", "fp16"),
}
# They leave the loop to the script, and scale the gradients themselves.
_WRAP_THE_STEP: tuple[Framework, ...] = ("fabric", "accelerate")
# A scaler that is built on import would start CUDA before the script has chosen its GPUs.
_SHARED_SCALER = '''\
@{functools}.cache
def {name}():
    """The one scaler of this process, which must outlast each epoch."""
    return {scaler}
'''


@dataclass(frozen=True)
class Fp16(SourceChange):
    @property
    def name(self) -> str:
        return "fp16"

    def patch(self, case: Case) -> Patch:
        check_full_precision(case.run)
        edits = Edits()
        wrapping = next((framework for framework in _WRAP_THE_STEP if settings_calls(case.sources, framework)), None)
        owner = loop_owner(case) or wrapping
        if owner is not None:
            source, call = settings_call(case.sources, owner)
            name, value = _SETTINGS[owner]
            set_arguments(edits[source], call, **{name: edits[source].literal(value)})
        else:
            _scale(case, edits)
        return Patch("The forward pass and the loss run under autocast to float16, with a GradScaler.", edits.result())

    def effect(self, case: Case) -> str:
        return (
            "Matrix products and convolutions are computed in float16, and a step whose gradients overflow is skipped. "
            "The weights and the optimizer stay in float32."
        )

    def estimate(self, case: Case) -> Change:
        return estimates.in_half_precision(case.run)


def _scale(case: Case, edits: Edits) -> None:
    backwards, steps = backward_calls(case), step_calls(case)
    if len(backwards) != 1 or len(steps) != 1:
        raise NoPatch("A scaler is written only for one line that calls backward and one that steps an optimizer.")
    (source, backward), step = backwards[0], steps[0][1]
    if steps[0][0] is not source or source.body_of(step) is not source.body_of(backward):
        raise NoPatch(f"{source.where(backward)} calls backward, and another function steps the optimizer.")
    if any(wrapper.kind == "FullyShardedDataParallel" for trace in case.run.processes for wrapper in trace.wrappers):
        raise NoPatch("FullyShardedDataParallel needs a ShardedGradScaler, and its own mixed_precision.")
    if any(last_name(call) == "scale" for call in walk(backward, cst.Call)):
        raise NoPatch(f"The script has a scaler of its own at {source.where(backward)}. Turn it on with its option.")
    assert isinstance(step.func, cst.Attribute) and isinstance(backward.func, cst.Attribute)
    info = case.seen(step.func.value)
    is_optimizer = info is None or "chedul" not in info.name
    if step.args or backward.args or root_of(step.func.value) is None or not is_optimizer:
        raise NoPatch(f"A scaler cannot stand in for the calls at {source.where(backward)} and {source.where(step)}.")
    edit, optimizer = edits[source], source.code(step.func.value)
    split = put_under_autocast(case, edits, "float16")
    scaler = _define_scaler(edit, step.func.value)
    if backward in split:
        edit.insert_after(
            source.statement_of(backward), line_of(backward_on(backward, f"{scaler}.scale({split[backward]})"))
        )
    else:
        root = backward.func.value.with_changes(lpar=[], rpar=[])
        edit.replace(backward.func.value, f"{scaler}.scale({source.code(root)})")
    if reader := _first_to_read_gradients(source, backward, step):
        edit.insert_under_comments(reader, cst.parse_statement(f"{scaler}.unscale_({optimizer})"))
    edit.replace(step, f"{scaler}.step({optimizer})")
    edit.insert_after(source.own_line(step), cst.parse_statement(f"{scaler}.update()"))


def _define_scaler(edit: Edit, optimizer: cst.BaseExpression) -> str:
    """Build one scaler for as long as the optimizer lives. Return the code that refers to it."""
    source = edit.source
    code = f"{edit.library('torch')}.amp.GradScaler({edit.literal('cuda')})"
    place = set_up_place(source, optimizer)
    is_attribute = isinstance(optimizer, cst.Attribute) and last_name(optimizer.value) == "self"
    if (
        place is None
        or not (isinstance(optimizer, cst.Name) or is_attribute)
        or (not is_attribute and source.body_of(place[0]) not in (source.module, *source.around(optimizer)))
    ):
        parts = {"functools": edit.library("functools"), "scaler": code}
        return f"{edit.helper('grad_scaler', _SHARED_SCALER, optimizer, **parts)}()"
    name = edit.name("scaler")
    if is_attribute and place[1]:
        name = f"self.{unused_name('scaler', map(last_name, source.attributes))}"
    (edit.insert_after if place[1] else edit.insert_before)(place[0], cst.parse_statement(f"{name} = {code}"))
    return name


def _first_to_read_gradients(source: Source, backward: cst.Call, step: cst.Call) -> cst.BaseStatement | None:
    """Return the statement before which the gradients must be unscaled, once a step."""
    line, after = source.own_line(step), source.start(backward)
    if source.start(step) < after:
        raise NoPatch(f"{source.where(step)} steps the optimizer above the line that calls backward.")
    between = [call for call in source.calls if after < source.start(call) < source.start(line)]
    mentions = [node for node in source.attributes if after < source.start(node) < source.start(line)]
    readers: list[cst.CSTNode] = [node for node in mentions if node.attr.value == "grad"]
    readers += [call for call in between if not _is_harmless(call) and not source.holds(backward, call)]
    if not readers:
        return None
    earlier = source.siblings(line)[0]
    holders = [statement for statement in earlier if any(source.holds(statement, node) for node in readers)]
    strays = [node for node in readers if not any(source.holds(statement, node) for statement in earlier)]
    for node in (node for node in strays if any(word in source.code(node) for word in ("grad", "clip", "norm"))):
        raise NoPatch(f"{source.where(node)} reads the gradients, and does not run once for each step.")
    return next((statement for statement in holders if not source.holds(statement, backward)), None)


def _is_harmless(call: cst.Call) -> bool:
    return last_name(call) in ("item", "size", "len", "detach", "time", "append", "print", "format")
