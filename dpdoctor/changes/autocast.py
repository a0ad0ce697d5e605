"""Puts the forward pass and the loss under autocast, for `bf16` and `fp16`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

import libcst as cst

from dpdoctor.changes.statements import calls_any, is_assignment, value_of
from dpdoctor.changes.training import (
    Line,
    backward_calls,
    forward_routes,
    is_torch_loss,
    mentioning,
    training_calls,
    unrun_forwards,
)
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edits, replaced
from dpdoctor.codemod.syntax.origins import origins
from dpdoctor.codemod.syntax.source import NoPatch, Source, expressions_in, last_name, walk
from dpdoctor.record.run import Run

_REFUSED_BY_AUTOCAST = {"BCELoss", "binary_cross_entropy"}
# What these give does not depend on the tensor's type.
_ANY_TYPE = {"argmax", "argmin", "backward", "dim", "float", "item", "shape", "size", "tolist"}
_SAME_VALUES = {"data", "detach", "cpu"}


def check_full_precision(run: Run) -> None:
    """Raise NoPatch if the training's forward passes compute in half precision."""
    calls = {call.id for call in training_calls(run)}
    for trace in run.processes:
        made = (block for block in trace.blocks if block.call in calls and block.stage == "training")
        if any(block.shape and "float16" in block.shape.dtype for block in made):
            raise NoPatch("The script already computes in half precision.")


def put_under_autocast(case: Case, edits: Edits, dtype: str) -> dict[cst.Call, str]:
    """Wrap each forward pass that trains. Return the `backward` calls that were split off, with their loss's name.

    Such a call's statement is the caller's to write, after the one that it was part of.
    """
    _check_transforms(case)
    backwards = backward_calls(case)
    bodies = {source.body_of(call) for source, call in backwards}
    chosen = dict.fromkeys(_statement_to_wrap(route, bodies) for route in forward_routes(case))
    for source, backward in backwards:
        # Another branch may run in a later step, or with other flags.
        others = unrun_forwards(case, source, backward, [line for other, line in chosen if other is source])
        plain = (line for line in others if is_assignment(line) and not any(_autocast_items(source, line)))
        chosen |= dict.fromkeys((source, line) for line in plain)
    wrapped: set[cst.CSTNode] = set()
    split: dict[cst.Call, str] = {}
    for source, first in sorted(chosen, key=lambda line: line[0].start(line[1])):
        if first in wrapped:
            continue
        edit = edits[source]
        manager = f"{edit.library('torch')}.autocast({edit.literal('cuda')}, dtype={edit.library('torch')}.{dtype})"
        own = next(_autocast_items(source, first), None)
        region = _region(case, source, first) if own is None else list(source.parent(own).body.body)  # type: ignore[attr-defined]
        _check_losses(case, source, region)
        wrapped.update(region)
        if own is not None:
            edit.replace(own.item, manager)
            edit.insert_after(source.parent(own), *_casts(case, source, region))
            continue
        body = list(region)
        if call := next((call for _, call in backwards if source.holds(first, call)), None):
            split[call] = edit.name("loss")
            body = [_loss_line(source, first, call, split[call])]
        inside = [body[0].with_changes(leading_lines=[]), *body[1:]]
        item = cst.WithItem(cst.parse_expression(manager))
        edit.replace(first, cst.With([item], cst.IndentedBlock(inside), leading_lines=first.leading_lines))  # type: ignore[attr-defined]
        for statement in region[1:]:
            edit.remove(statement, "nothing")
        edit.insert_after(region[-1], *_casts(case, source, region))
    return split


def backward_on(call: cst.Call, root: str) -> cst.Call:
    """Return the `backward` call with another tensor to start from."""
    assert isinstance(call.func, cst.Attribute)
    changed: cst.Call = replaced(call, {call.func.value: cst.parse_expression(root)})
    return changed


def _statement_to_wrap(route: list[Line], bodies: set[cst.CSTNode]) -> Line:
    """Return the statement beside the `backward` call, or else the innermost one that keeps what the model returned."""
    beside = [(source, statement) for source, statement in route if source.body_of(statement) in bodies]
    for source, statement in [*beside[:1], *route]:
        if is_assignment(statement) or ((source, statement) in beside[:1] and calls_any(statement, "backward")):
            return source, statement
    raise NoPatch(f"What the model returns at {route[0][0].where(route[0][1])} is not assigned to a variable.")


def _autocast_items(source: Source, node: cst.CSTNode) -> Iterator[cst.WithItem]:
    items = (item for outer in source.around_in_body(node) if isinstance(outer, cst.With) for item in outer.items)
    return (item for item in items if last_name(item.item) == "autocast")


def _region(case: Case, source: Source, first: cst.BaseStatement) -> list[cst.BaseStatement]:
    """Return the statement, and the assignments after it as far as they extend the graph."""
    if not is_assignment(first):
        return [first]
    plain = itertools.takewhile(lambda s: is_assignment(s) and not calls_any(s, "grad"), source.siblings(first)[1])
    region = [first, *plain]
    has_run = any(map(case.seen, walk(first, cst.Call)))
    while has_run and len(region) > 1 and not has_graph(case, region[-1]):
        region.pop()
    return region


def has_graph(case: Case, statement: cst.CSTNode) -> bool:
    """Return whether an assignment stores a tensor with a graph."""
    values = [getattr(part, "value", None) for part in getattr(statement, "body", ())]
    values += [element.value for value in values if isinstance(value, cst.Tuple) for element in value.elements]
    infos = (case.seen(value) for value in values if value is not None)
    return any(info is not None and (info.requires_grad or bool(info.reductions)) for info in infos)


def _loss_line(source: Source, statement: cst.CSTNode, call: cst.Call, name: str) -> cst.BaseStatement:
    match source.own_line(statement).body[0]:
        case cst.Expr(value=cst.Call(func=cst.Attribute(value=root), args=[]) as whole) if whole is call:
            value = root.with_changes(lpar=[], rpar=[]) if len(source.lines(root)) == 1 else root
            return statement.with_changes(body=[cst.Assign([cst.AssignTarget(cst.Name(name))], value)])  # type: ignore[return-value]
    raise NoPatch(f"{source.where(call)} runs the forward and the backward pass in one expression.")


def _check_losses(case: Case, source: Source, region: Sequence[cst.CSTNode]) -> None:
    """Refuse BCELoss, also where it lies outside the block: a half-precision sigmoid rounds to exactly 1."""
    if not mentioning(case, _REFUSED_BY_AUTOCAST):
        return
    calls = [(source, call) for call in walk(source.body_of(region[0]), cst.Call)]
    for _, call in list(calls):
        info = case.seen(call.func)
        if info is not None and info.code_at is not None:
            there = case.files.sources([info.code_at.file])
            functions = (f for other in there for f in other.functions if info.code_at.line in other.lines(f))
            calls += [(there[0], inner) for function in functions for inner in walk(function, cst.Call)]
    for other, call in calls:
        info = case.seen(call.func)
        is_loss = info is None or info.kind == "module"
        made = [origin for _, origin in origins(case.sources, other, call.func)] if is_loss else []
        if not _REFUSED_BY_AUTOCAST.isdisjoint([info.short_name if info else "", *map(last_name, [call, *made])]):
            raise NoPatch(
                f"{other.where(call)} may compute a binary cross entropy of probabilities, which autocast refuses. "
                "Give the logits to BCEWithLogitsLoss."
            )


def _check_transforms(case: Case) -> None:
    """Refuse a Fourier transform in the model. Autocast leaves its input alone, and cuFFT may refuse half precision."""
    files = {call.code_at.file for calls in case.module_calls for call in calls if call.code_at}
    for source in (source for source in case.files.sources(sorted(files)) if b"fft" in source.content):
        for call in source.calls:
            is_forward = re.fullmatch(r"torch\.(fft\.r?fft[2n]?|stft)", source.imported_name(call.func))
            if is_forward and call.args and last_name(call.args[0].value) not in ("float", "double"):
                raise NoPatch(
                    f"The FFT at {source.where(call)} may be given half precision. Call .float() on its input."
                )


def _casts(case: Case, source: Source, region: Sequence[cst.CSTNode]) -> list[cst.BaseStatement]:
    """Return the lines that give later code the float32 tensors which it had before."""
    names: dict[str, None] = {}
    for target in (node for line in region for node in expressions_in(line) if source.is_stored(node)):
        value = value_of(source, target)
        # Autocast computes torch's losses in float32.
        if not isinstance(target, cst.Name | cst.Attribute) or (value and is_torch_loss(case, source, value)):
            continue
        for other, reader in _later_readers(case, source, region, target):
            info = case.seen(reader) or (case.seen(value) if value else None)
            if info is None or _takes_any_type(other, reader):
                continue
            if info.shape is not None and info.shape.dtype.endswith("float32"):
                names[source.code(target)] = None
            elif info.kind == "other":
                _check_no_numpy(case, other, reader)
    return [cst.parse_statement(f"{name} = {name}.float()") for name in names]


def _later_readers(
    case: Case, source: Source, region: Sequence[cst.CSTNode], target: cst.Name | cst.Attribute
) -> Iterator[flow.Place]:
    if isinstance(target, cst.Name):
        found: list[flow.Place] = [(source, name) for name in flow.readers(source, target)]
    else:
        alike = ((other, node) for other in case.sources for node in other.attributes)
        found = [(other, node) for other, node in alike if last_name(node) == last_name(target)]
        found = [(other, node) for other, node in found if not other.is_stored(node)]
    return (
        (other, node)
        for other, node in found
        if other is not source or not any(source.holds(line, node) for line in region)
    )


def _takes_any_type(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    if isinstance(parent, cst.Attribute) and parent.attr.value in _SAME_VALUES:
        return _takes_any_type(source, parent)
    if isinstance(parent, cst.Call) and parent.func is node:
        return _takes_any_type(source, parent)
    return isinstance(parent, cst.Del) or (isinstance(parent, cst.Attribute) and parent.attr.value in _ANY_TYPE)


def _check_no_numpy(case: Case, source: Source, reader: cst.CSTNode) -> None:
    """Refuse where a tensor inside a tuple or a dict, which no one line can cast, may be given to NumPy."""

    def stops(source: Source, node: cst.CSTNode) -> bool:
        info = case.seen(node)
        is_whole = info is not None and info.shape is not None and "float" not in info.shape.dtype
        return is_whole or last_name(node) in _ANY_TYPE or is_torch_loss(case, source, node)

    for other, node in flow.spread(case.sources, (source, reader), stops):
        if isinstance(node, cst.Call) and last_name(node) == "numpy":
            raise NoPatch(f"{other.where(node)} may give NumPy a part of the outputs. Call .float() on it there.")
