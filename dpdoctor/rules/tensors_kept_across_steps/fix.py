"""Keeps a tensor without its graph, or on the host, where every later use allows that."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import libcst as cst

from dpdoctor.analysis.memory.growth import leaks
from dpdoctor.analysis.timeline import Timeline
from dpdoctor.analysis.usage import under_trainer
from dpdoctor.codemod import graphs
from dpdoctor.codemod.arguments import set_arguments, settings_call
from dpdoctor.codemod.base import Case, Patch, no_doubts
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.doubts import only_reports
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit, Edits
from dpdoctor.codemod.syntax.flow import Place
from dpdoctor.codemod.syntax.origins import origins
from dpdoctor.codemod.syntax.source import HarmfulFix, NoPatch, Source, expressions_in, last_name, walk

# After these, it makes no difference where the tensor was.
_LEAVE_THE_GPU = {"cpu", "item", "tolist", "len", "float", "int", "size", "numel", "clear"}
# With no other tensor, these work alike on the host, in every type.
_ON_ANY_DEVICE = {
    *"cat concat stack vstack argmax argmin max min sum mean softmax log_softmax sigmoid detach".split(),
    *"float double long view reshape flatten squeeze unsqueeze transpose permute contiguous".split(),
}
_ASK_FOR_THE_GRAPH = {"backward", "grad", "grad_fn", "requires_grad", "register_hook", "retain_grad"}
_CUT_THE_GRAPH = {"detach", "item", "tolist", "data", "len", "argmax", "size", "shape"}
_MIN_VALUES_TO_MOVE = 1024


class _Kept(NamedTuple):
    """An expression whose value is stored."""

    source: Source
    value: cst.BaseExpression
    # The call that stores it, unless it is added to a total.
    call: cst.Call | None

    @property
    def container(self) -> cst.BaseExpression | None:
        """The list that it is appended to."""
        match self.call:
            case cst.Call(func=cst.Attribute(value=container, attr=cst.Name(value="append"))):
                return container
        return None


def patches(case: Case) -> Iterator[Patch]:
    blocks, traces = Timeline(case.run).blocks, case.run.processes
    every = (leak for place, trace in enumerate(traces) for leak in leaks(blocks, place, trace))
    found = [leak for leak in every if (leak.kept_by or leak.site) == case.site]
    steps = (block.step for x in found for block in traces[x.process].blocks if block.born in x.releases)
    step, is_output = min(steps, default=1), any(leak.kept_by is None for leak in found)
    if any(leak.evaluating and under_trainer(traces[leak.process]) for leak in found):
        source, call = settings_call(case.sources, "trainer")
        edit = Edit(source)
        set_arguments(edit, call, eval_accumulation_steps="1")
        summary = "Trainer moves each evaluation batch's predictions to the host."
        yield Patch(summary, edit.result(), doubts=no_doubts, uncompared="Trainer only copies the predictions earlier")
        return
    kept = list(_kept_values(case))
    if not kept:
        raise NoPatch(
            f"No list or total of the script's was seen to get a tensor from {case.site.file}:{case.site.line}."
        )
    # A sum of terms that becomes the step's loss is not what is kept.
    needs = {each: next(_needs_of_the_graph(case, each), None) for each in kept}
    if all(needs.values()):
        raise HarmfulFix(needs[kept[-1]])
    kept = [each for each in kept if not needs[each]]
    edits = Edits()
    methods = {each: _methods(case, each, is_output) for each in kept}
    for each, names in methods.items():
        edits[each.source].replace(each.value, partial(_called, methods=names))
    used = {name for names in methods.values() for name in names}
    if not used:
        raise NoPatch(f"What is stored at {kept[0].source.where(kept[0].value)} has no graph, and is in no plain list.")
    how = " and ".join(text for name, text in (("detach", "without its graph"), ("cpu", "on the host")) if name in used)
    detached = [each for each in kept if "detach" in methods[each]]
    yield Patch(
        f"What is kept is kept {how}.",
        edits.result(),
        step,
        lambda coverage: _doubts(case, detached, coverage),
        moves_to_host="cpu" in used,
    )


def _called(node: cst.BaseExpression, methods: list[str]) -> cst.BaseExpression:
    if methods and not isinstance(node, cst.Name | cst.Attribute | cst.Call | cst.Subscript) and not node.lpar:
        node = node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    for name in methods:
        node = cst.Call(cst.Attribute(node, cst.Name(name)))
    return node


def _kept_values(case: Case) -> Iterator[_Kept]:
    """Yield the tensors that are stored by the finding's line, or that come from it and are stored."""
    home = case.files.source(case.site.file)
    here = [node for node in expressions_in(home.module) if case.site.line == home.lines(node)[0]]
    function = home.body_of(here[0]) if here else None
    starts = [(home, node) for node in here if isinstance(node, cst.Call | cst.BinaryOperation)]
    reached = {*here, *(node for start in starts for _, node in flow.spread(case.sources, start, _is_a_number))}
    for source in case.sources:
        for each in map(_without_numbers, _stores(source)):
            info = case.seen(each.value)
            callees = [found for _, found in flow.definitions(case.sources, each.call)] if each.call else []
            if info is None or info.kind != "tensor" or info.device is None or _is_a_parameter(source, each.value):
                continue
            if (each.value in reached or function in callees) and not _joins(each.value):
                yield each


def _without_numbers(kept: _Kept) -> _Kept:
    """Return the side of a conditional expression that is a tensor, if the other is a number."""
    if isinstance(choice := kept.value, cst.IfExp):
        for side, other in ((choice.body, choice.orelse), (choice.orelse, choice.body)):
            if isinstance(other, cst.BaseNumber) or last_name(other) == "item":
                return kept._replace(value=side)
    return kept


def _is_a_number(source: Source, node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call) and last_name(node) in _LEAVE_THE_GPU - {"float"}


def _is_a_parameter(source: Source, value: cst.BaseExpression) -> bool:
    """Return whether a meter adds up its argument. Other callers may give it numbers, so the call is patched."""
    names = [name for name in walk(value, cst.Name) if name in source.variables and name.value != "self"]
    return bool(names) and all(
        any(isinstance(source.parent(found), cst.Param) for found in source.mentions(name)) for name in names
    )


def _joins(value: cst.BaseExpression) -> bool:
    return any(last_name(call) in ("cat", "concat", "stack") for call in walk(value, cst.Call))


def _stores(source: Source) -> Iterator[_Kept]:
    for call in source.calls:
        if isinstance(call.func, cst.Attribute) and last_name(call) in ("append", "update") and call.args:
            yield from [_Kept(source, call.args[0].value, call)] * (not call.args[0].star)
    for total in walk(source.module, cst.AugAssign):
        yield from [_Kept(source, total.value, None)] * isinstance(total.operator, cst.AddAssign)
    for assignment in walk(source.module, cst.Assign):
        match assignment:
            case cst.Assign(targets=[only], value=cst.BinaryOperation(operator=cst.Add(), left=left, right=right)):
                yield from [_Kept(source, right, None)] * (source.code(left) == source.code(only.target))


def _methods(case: Case, kept: _Kept, is_output: bool) -> list[str]:
    """Return the methods to call on the value. Raise NoPatch if it needs one that a later use rules out.

    `is_output` says that the kept tensors themselves take the memory, and not their graphs.
    """
    source, info = kept.source, case.seen(kept.value)
    assert info is not None and info.shape is not None
    methods = []
    if info.requires_grad:
        methods.append("detach")
    if math.prod(info.shape.sizes) >= _MIN_VALUES_TO_MOVE and kept.container is not None:
        obstacle = next(_needs_the_gpu(case, kept), None)
        if obstacle and (is_output or not methods):
            raise NoPatch(obstacle)
        methods += ["cpu"] * (obstacle is None)
    if methods and (info.varies or not _is_always_a_tensor(case, source, kept.value)):
        raise NoPatch(f"What {source.where(kept.value)} keeps may not always be a tensor.")
    return methods


def _is_always_a_tensor(case: Case, source: Source, value: cst.BaseExpression) -> bool:
    if isinstance(value, cst.BinaryOperation):
        sides = [side for side in (value.left, value.right) if (info := case.seen(side)) and info.kind == "tensor"]
        return any(_is_always_a_tensor(case, source, side) for side in sides)
    found = [origin for _, origin in origins(case.sources, source, value)]
    return not any(
        isinstance(origin, cst.BaseNumber | cst.Tuple | cst.List | cst.Dict)
        or last_name(origin) in ("None", "item", "get")
        for origin in found
    )


def _graph_readers(case: Case, kept: _Kept) -> Iterator[Place]:
    def stops(source: Source, node: cst.CSTNode) -> bool:
        is_cut = not isinstance(node, cst.Name) and last_name(node) in _CUT_THE_GRAPH
        return is_cut or isinstance(node, cst.Comparison | cst.FormattedString)

    return flow.spread(case.sources, (kept.source, kept.value), stops)


def _needs_of_the_graph(case: Case, kept: _Kept) -> Iterator[str]:
    info = case.seen(kept.value)
    for source, use in _graph_readers(case, kept) if info and info.requires_grad else ():
        if last_name(use) in _ASK_FOR_THE_GRAPH and not isinstance(use, cst.Name):
            yield f"{source.where(use)} can need the graph of what {kept.source.where(kept.value)} keeps."


def _needs_the_gpu(case: Case, kept: _Kept) -> Iterator[str]:
    """Yield why the list's tensors must stay where they are."""
    source, container = kept.source, kept.container
    assert container is not None
    here = source.where(kept.value)
    is_own = isinstance(container, cst.Name) or last_name(getattr(container, "value", container)) == "self"
    made = [origin for _, origin in origins(case.sources, source, container)]
    is_new = all(isinstance(origin, cst.List) and not origin.elements for origin in made)
    if not is_own or not is_new or _is_shared(case, source, container):
        yield f"The list at {here} comes from elsewhere, so not all of its uses are known."
    tensors = [name for name in walk(kept.value, cst.Name) if (info := case.seen(name)) and info.kind == "tensor"]
    changes = [change for name in tensors for change in flow.changes_to(source, name)]
    changes += [
        x
        for name in tensors
        for x in source.mentions(name)
        if isinstance(source.parent(x), cst.AugAssign) and source.is_stored(x)
    ]
    for change in changes:
        if source.start(change) > source.start(kept.value) and not source.holds(kept.value, change):
            yield f"{source.where(change)} can change the tensor after {here} has kept it."

    def stops(there: Source, node: cst.CSTNode) -> bool:
        is_builtin = isinstance(node, cst.Call) and isinstance(node.func, cst.Name)
        is_cast = last_name(node) in ("float", "int") and not is_builtin
        return (last_name(node) in _LEAVE_THE_GPU | {"shape"} and not isinstance(node, cst.Name)) and not is_cast

    found = list(flow.spread(case.sources, (source, kept.value), stops))
    moved = {node for _, node in found}
    for other, node in found:
        is_ours = node in (kept.value, kept.call, kept.call and kept.call.func)
        if not is_ours and not _works_on_the_host(case, other, node, moved):
            yield f"{other.where(node)} may need what {here} keeps on the GPU."


def _is_shared(case: Case, source: Source, container: cst.BaseExpression) -> bool:
    """Return whether the list has another name, under which its readers are not followed."""
    if not isinstance(container, cst.Name):
        return False
    stores = (source.parent(name) for name in source.mentions(container) if source.is_stored(name))
    others = (other for other in case.sources if other is not source and source.is_global(container))
    return any(isinstance(store, cst.Param) for store in stores) or any(
        name.value == container.value for other in others for name in walk(other.module, cst.Name)
    )


def _works_on_the_host(case: Case, source: Source, node: cst.CSTNode, moved: set[cst.CSTNode]) -> bool:
    parent = source.parent(node)
    if isinstance(parent, cst.AugAssign) or isinstance(flow.partner(source, node), cst.Subscript):
        return False
    if isinstance(parent, cst.Return | cst.Yield) and not _is_called_by_the_script(case, source, parent):
        return False
    if isinstance(node, cst.Call):
        others = [arg.value for arg in node.args if arg.value not in moved]
        is_method = isinstance(node.func, cst.Attribute) and not source.imported_name(node.func)
        is_torchs = source.imported_name(node.func).startswith("torch.") or (is_method and node.func in moved)
        if is_torchs and last_name(node) in _ON_ANY_DEVICE:
            # A list that is written out may join it with a tensor on the GPU.
            return all(name.value in ("True", "False") for other in others for name in walk(other, cst.Name))
        return not is_torchs and graphs.is_followed(case, node) and not is_method
    if isinstance(node, cst.Subscript):
        return node.value in moved and not any(name for part in node.slice for name in walk(part, cst.Name))
    if isinstance(node, cst.Attribute):
        is_reference = node.value not in moved
        return is_reference or last_name(node) in _ON_ANY_DEVICE | {"data", "values", "indices"}
    if isinstance(node, cst.Tuple):
        return isinstance(parent, cst.Return | cst.Del)
    return isinstance(node, cst.Name | cst.IfExp)


def _is_called_by_the_script(case: Case, source: Source, node: cst.CSTNode) -> bool:
    function = source.body_of(node)
    return isinstance(function, cst.FunctionDef) and any(flow.callers(case.sources, function, source))


def _doubts(case: Case, detached: list[_Kept], coverage: Coverage) -> Iterator[str]:
    for kept in detached:
        here, body = kept.source.where(kept.value), kept.source.body_of(kept.value)
        if kept.container is not None and _is_shared(case, kept.source, kept.container):
            yield f"The list at {here} comes from elsewhere, so not all of its uses are known."
        for source, node in _graph_readers(case, kept):
            is_known = isinstance(node, cst.Call) and (graphs.is_plain(source, node) or graphs.is_followed(case, node))
            if isinstance(node, cst.Call) and not (is_known or node is kept.call or only_reports(source, node)):
                yield f"{source.where(node)} is given what {here} keeps, and may need its graph."
            if isinstance(source.parent(node), cst.Return) and not _is_called_by_the_script(case, source, node):
                yield f"{source.where(node)} returns what {here} keeps to code that may need its graph."
        if isinstance(body, cst.FunctionDef) and body.name.value == "forward":
            yield f"{here} is in a module's forward, whose caller may need the graph."
