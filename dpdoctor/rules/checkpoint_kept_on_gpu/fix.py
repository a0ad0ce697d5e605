"""Loads a checkpoint to the host."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.doubts import Doubts
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit, with_keyword
from dpdoctor.codemod.syntax.source import HarmfulFix, NoPatch, Source, key_of, keyword, last_name, walk

# Calls that work alike wherever the tensors are.
_ANYWHERE = {
    *"items keys values get pop copy update append dict OrderedDict list set sorted len isinstance".split(),
    *"print format save replace startswith endswith removeprefix consume_prefix_in_state_dict_if_present".split(),
}
_ASK_NO_VALUES = cst.Is | cst.IsNot | cst.In | cst.NotIn
_LEAVE_NO_TRACE = {"load_state_dict", "cuda", "to", "cpu", "item", "size", "numel", "copy_"}
# What takes a single number on the host along with tensors on any device.
_MIX_DEVICES = {"max", "min", "float", "int", "round", "format", "print"}


def patches(case: Case) -> Iterator[Patch]:
    source = case.files.source(case.site.file)
    seen = ((call, case.seen(call.func)) for call in source.calls_at(case.site.line))
    loads = [call for call, info in seen if info and info.name == "torch.serialization.load"]
    if not loads or any(arg.star for call in loads for arg in call.args):
        raise NoPatch(f"At {case.site.file}:{case.site.line} it is not the script that says where the checkpoint goes.")
    edit = Edit(source)
    host = edit.literal("cpu")
    for call in loads:
        if given := keyword(call, "map_location", 1):
            edit.replace(given.value, host)
        else:
            edit.replace(call, with_keyword(call, "map_location", host))
    readers = [place for call in loads for place in _readers(case, source, call)]
    yield Patch("The checkpoint is loaded to the host.", edit.result(), doubts=lambda ran: _doubts(case, readers, ran))


def _is_loop_variable(source: Source, node: cst.CSTNode) -> bool:
    loops = (getattr(outer, "for_in", outer) for outer in source.around(node))
    targets = (loop.target for loop in loops if isinstance(loop, cst.For | cst.CompFor))
    return isinstance(node, cst.Name) and any(name.value == node.value for t in targets for name in walk(t, cst.Name))


def _readers(case: Case, start: Source, load: cst.Call) -> list[flow.Place]:
    """Return every expression that may hold one of the checkpoint's tensors, or be made from one, on any path."""
    numbers: list[flow.Place] = []

    def stops(source: Source, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.Call) and keyword(node, "assign", 2) and last_name(node) == "load_state_dict":
            raise HarmfulFix(f"{source.where(node)} makes the checkpoint's own tensors the model's weights.")
        if isinstance(node, cst.Call) and last_name(node) in _LEAVE_NO_TRACE:
            return True
        if isinstance(node, cst.Comparison) and all(isinstance(c.operator, _ASK_NO_VALUES) for c in node.comparisons):
            return True
        # A variable may have been seen with another value than the one that is followed.
        is_variable = isinstance(node, cst.Name | cst.Attribute) and not _is_loop_variable(source, node)
        info = None if is_variable else case.seen(node)
        if info is None and key_of(node) is not None:
            twins = (found for found in walk(source.body_of(node), cst.Subscript) if found.deep_equals(node))
            info = next(filter(None, map(case.seen, twins)), None)
        if info is None or info.kind == "callable":
            return isinstance(node, cst.FormattedString) or last_name(node) in ("shape", "dtype")
        if info.shape is not None and not info.shape.sizes and not info.varies:
            numbers.append((source, node))
            return True
        return info.kind == "plain" and not info.varies

    def takes_a_number(source: Source, node: cst.CSTNode) -> bool:
        is_arithmetic = isinstance(node, cst.BinaryOperation | cst.Comparison | cst.FormattedString)
        return is_arithmetic or (isinstance(node, cst.Call) and last_name(node) in _MIX_DEVICES | _LEAVE_NO_TRACE)

    found = list(flow.spread(case.sources, (start, load), stops))
    return found + [place for number in numbers for place in flow.spread(case.sources, number, takes_a_number)]


def _doubts(case: Case, readers: list[flow.Place], coverage: Coverage) -> Iterator[str]:
    judge = Doubts(case.sources, coverage, harmless=lambda source, node: False)
    given = {node for _, node in readers}
    for source, node in readers:
        parent, target = source.parent(node), flow.partner(source, node)
        owner = case.seen(target.value) if isinstance(target, cst.Attribute) else None
        is_given_away = isinstance(target, cst.Attribute) and last_name(target.value) != "self"
        if (owner is not None and owner.kind in ("module", "tensor")) or _stores_by_name(node):
            yield f"{source.where(node)} gives part of the checkpoint to an object, which may need it on a GPU."
        is_used = is_given_away or isinstance(parent, cst.AugAssign) or _needs_a_device(case, node)
        if is_used and not coverage.ran(source, node):
            yield from judge.unrun([(source, node)], "it may need the checkpoint's tensors on a GPU")
        elif isinstance(node, cst.Call) and is_used and any(arg.value in given for arg in node.args):
            # An object's `__call__` or `forward`, into which a value cannot be followed by name.
            for other, function in coverage.callees(source, node):
                yield from judge.unrun([(other, function)], "it may need the checkpoint's tensors on a GPU")
                kept = (part for part in walk(function, cst.Attribute) if other.is_stored(part))
                yield from (f"{other.where(part)} may keep part of the checkpoint for later." for part in kept)
        # `x.to(tensor)` and `x.to(tensor.device)` go where the tensor is.
        if isinstance(parent, cst.Arg) and last_name(source.parent(parent)) in ("to", "cuda"):
            yield f"{source.where(node)} moves a tensor to wherever the checkpoint is."


def _stores_by_name(node: cst.CSTNode) -> bool:
    if not isinstance(node, cst.Call):
        return False
    return any(name.value in ("register_buffer", "setattr", "__dict__", "vars") for name in walk(node.func, cst.Name))


def _needs_a_device(case: Case, node: cst.CSTNode) -> bool:
    if isinstance(node, cst.Call):
        return last_name(node) not in _ANYWHERE and not any(flow.definitions(case.sources, node))
    return isinstance(node, cst.BinaryOperation | cst.Comparison)
