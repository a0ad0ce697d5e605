"""Loads a checkpoint to the host."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.fixes.base import Case, Patch
from dpdoctor.fixes.syntax import flow
from dpdoctor.fixes.syntax.editing import Edit, with_keyword
from dpdoctor.fixes.syntax.source import NoPatch, Source, key_of, keyword, last_name, walk

# Calls that work alike wherever the tensors are.
_ANYWHERE = {
    *"items keys values get pop copy update append dict OrderedDict list set sorted len isinstance".split(),
    *"print format save replace startswith endswith removeprefix consume_prefix_in_state_dict_if_present".split(),
}
_LEAVE_NO_TRACE = {"load_state_dict", "cuda", "to", "cpu", "item", "size", "numel", "copy_"}


def patches(case: Case) -> Iterator[Patch]:
    source = case.files.source(case.site.file)
    seen = ((call, case.seen(call.func)) for call in source.calls_at(case.site.line))
    loads = [call for call, sight in seen if sight and sight.name == "torch.serialization.load"]
    if not loads or any(arg.star for call in loads for arg in call.args):
        raise NoPatch(f"At {case.site.file}:{case.site.line} it is not the script that says where the checkpoint goes.")
    edit = Edit(source)
    host = edit.literal("cpu")
    for call in loads:
        if given := keyword(call, "map_location", 1):
            edit.replace(given.value, host)
        else:
            edit.replace(call, with_keyword(call, "map_location", host))
    unsafe = next((reason for call in loads for reason in _unproved_uses(case, source, call)), None)
    yield Patch("The checkpoint is loaded to the host.", edit.result(), unsafe=unsafe)


def _is_loop_variable(source: Source, node: cst.CSTNode) -> bool:
    loops = (getattr(outer, "for_in", outer) for outer in source.around(node))
    targets = (loop.target for loop in loops if isinstance(loop, cst.For | cst.CompFor))
    return isinstance(node, cst.Name) and any(name.value == node.value for t in targets for name in walk(t, cst.Name))


def _unproved_uses(case: Case, start: Source, load: cst.Call) -> Iterator[str]:
    """The proof covers the uses that ran. Any other may need the tensors on a GPU."""

    def stops(source: Source, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.Call) and keyword(node, "assign", 2) and last_name(node) == "load_state_dict":
            raise NoPatch(f"{source.where(node)} makes the checkpoint's own tensors the model's weights.")
        if isinstance(node, cst.Call) and last_name(node) in _LEAVE_NO_TRACE:
            return True
        # A variable may have been seen with another value than the one that is followed.
        is_variable = isinstance(node, cst.Name | cst.Attribute) and not _is_loop_variable(source, node)
        sight = None if is_variable else case.seen(node)
        if sight is None and key_of(node) is not None:
            twins = (found for found in walk(source.body_of(node), cst.Subscript) if found.deep_equals(node))
            sight = next(filter(None, map(case.seen, twins)), None)
        if sight is None or sight.kind == "callable":
            return isinstance(node, cst.FormattedString) or last_name(node) in ("shape", "dtype")
        # A single number on the host mixes with tensors on any device.
        is_number = sight.shape is not None and not sight.shape.sizes
        return sight.kind in ("plain", "module", "wrapper") or is_number

    for source, node in flow.spread(case.sources, (start, load), stops):
        is_followed = isinstance(node, cst.Call) and any(flow.definitions(case.sources, node))
        computes = isinstance(node, cst.BinaryOperation) or (
            isinstance(node, cst.Call) and last_name(node) not in _ANYWHERE and not is_followed
        )
        parent = source.parent(node)
        becomes_data = last_name(flow.partner(source, node) or parent) == "data" and isinstance(parent, cst.Assign)
        if (computes or becomes_data or isinstance(parent, cst.AugAssign)) and case.seen(node) is None:
            yield f"{source.where(node)} did not run, and may need the checkpoint's tensors on a GPU."
