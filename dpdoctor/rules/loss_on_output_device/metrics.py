"""Finds the reads of a wrapper's outputs that reduce each sample by itself, as `outputs.argmax(1)` does."""

from __future__ import annotations

import ast
from dataclasses import dataclass

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.source import Source, key_of, keyword, last_name, root_of, walk

_ELEMENTWISE = {"detach", "float", "sigmoid", "exp", "contiguous", "clone"}
# Each with the place of its `dim` after the tensor.
_KEEPS_THE_SHAPE = {"softmax": 0, "log_softmax": 0}
_GIVES_INDICES = {"argmax": 0, "argmin": 0}
_GIVES_A_PAIR = {"max": 0, "min": 0, "topk": 1}
_FACTS = {"size", "shape", "dim", "ndim", "numel", "dtype", "device"}


@dataclass(frozen=True)
class Metric:
    """An expression whose results for the chunks, joined, are its result for the batch."""

    node: cst.BaseExpression
    read: cst.BaseExpression
    # It stands under `no_grad`, and its values would otherwise have a graph.
    needs_detach: bool


def metric_on(case: Case, source: Source, call: cst.Call, name: cst.Name, rank: int) -> Metric | None:
    """Return the metric that begins with this read of a batch which has `rank` dimensions."""
    own = {o for o in source.around_in_body(name) if isinstance(o, cst.With)}
    others = own ^ {o for o in source.around_in_body(call) if isinstance(o, cst.With)}
    managers = {last_name(item.item) for block in others for item in block.items}
    if not managers <= {"no_grad", "autocast"}:
        return None
    node: cst.BaseExpression = name
    while (step := _next_step(source, node)) is not None:
        operation, node = step
        dims = {**_KEEPS_THE_SHAPE, **_GIVES_INDICES, **_GIVES_A_PAIR}
        if operation in dims and not _is_within_samples(case, source, node, dims[operation], rank):
            return None
        if operation in (*_KEEPS_THE_SHAPE, "exp") and "autocast" in managers:
            # Autocast would give it another type.
            return None
        if operation in _GIVES_A_PAIR:
            part = source.parent(node)
            if key_of(part) == 1 or (isinstance(part, cst.Attribute) and part.attr.value == "indices"):
                return Metric(part, name, False)  # type: ignore[arg-type]
            return Metric(node, name, "no_grad" in managers)
        if operation in _GIVES_INDICES or operation == "compare":
            return Metric(node, name, False)
        if operation not in (*_ELEMENTWISE, *_KEEPS_THE_SHAPE, "data"):
            return None
    return None


def only_looks(case: Case, source: Source, read: cst.BaseExpression, depth: int = 2) -> bool:
    """Return whether the read can neither change the tensor nor hand on a view of it."""
    parent = source.parent(read)
    if isinstance(parent, cst.Attribute) and parent.attr.value in _FACTS:
        return True
    user = source.parent(parent)
    if isinstance(parent, cst.Arg) and isinstance(user, cst.Call) and not parent.star and depth:
        functions = list(flow.definitions(case.sources, user))
        if functions and not source.imported_name(user.func).startswith("torch."):
            return all(
                not parameter.star and only_looks(case, other, inner, depth - 1)
                for other, function in functions
                for parameter in flow.parameters_for(function, user, parent)
                for inner in flow.readers(other, parameter.name)
            )
    operation, node = _next_step(source, read, with_any_arguments=True) or ("", read)
    if operation in ("data", "detach", "float", "contiguous"):
        return only_looks(case, source, node, depth)
    return operation in {*_ELEMENTWISE, *_KEEPS_THE_SHAPE, *_GIVES_INDICES, *_GIVES_A_PAIR, "compare"}


def _next_step(
    source: Source, node: cst.BaseExpression, with_any_arguments: bool = False
) -> tuple[str, cst.BaseExpression] | None:
    """Return the operation that is applied to the value, and its result. Its other arguments are written out."""
    parent = source.parent(node)
    if isinstance(parent, cst.Comparison) and parent.left is node and len(parent.comparisons) == 1:
        (test,) = parent.comparisons
        is_order = isinstance(test.operator, cst.GreaterThan | cst.GreaterThanEqual | cst.LessThan | cst.LessThanEqual)
        is_known = with_any_arguments or isinstance(test.comparator, cst.Float | cst.Integer)
        return ("compare", parent) if is_order and is_known else None
    if isinstance(parent, cst.Attribute) and parent.attr.value == "data" and not source.is_stored(parent):
        return "data", parent
    call = source.parent(parent) if isinstance(parent, cst.Attribute | cst.Arg) else None
    if not isinstance(call, cst.Call):
        return None
    is_function = call.args and call.args[0] is parent and source.imported_name(call.func).startswith("torch.")
    if call.func is not parent and not (is_function and (root := root_of(call.func)) and source.is_global(root)):
        return None
    names = (name for arg in call.args if arg is not parent for name in walk(arg.value, cst.Name))
    is_written_out = all(name.value in ("True", "False", "None") for name in names)
    return (last_name(call), call) if is_written_out or with_any_arguments else None


def _is_within_samples(case: Case, source: Source, call: cst.CSTNode, place: int, rank: int) -> bool:
    assert isinstance(call, cst.Call) and case.usage is not None
    given = keyword(call, "dim", place + bool(source.imported_name(call.func)))
    if given is None and last_name(call) != "topk":
        return False
    dim = ast.literal_eval(source.code(given.value)) if given else -1
    # Taking away an earlier dimension would move the batch's.
    return type(dim) is int and dim % rank > case.usage.wrapper.dim
