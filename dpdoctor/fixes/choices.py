"""Finds what another run of the script, with other flags, could do otherwise than this one did."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.fixes.base import Case
from dpdoctor.fixes.syntax import flow
from dpdoctor.fixes.syntax.origins import origins
from dpdoctor.fixes.syntax.source import Source, expressions_in, keyword, last_name, root_of, walk
from dpdoctor.record.proof import Sight

_NO_SETTINGS = ("ndim", "dtype", "training", "None", "True", "False")
_REDUCING = ("sum", "mean", "max", "topk", "sort", "norm", "std", "loss", "entropy")


def is_written_out(case: Case, source: Source, node: cst.CSTNode) -> bool:
    """It has one value in every run, which stands in the source."""
    found = origins(case.sources, source, node)
    names = (name.value for _, origin in found for name in walk(origin, cst.Name))
    return len({other.code(origin) for other, origin in found}) <= 1 and set(names) <= {"True", "False", "None"}


def other_reduction(case: Case) -> str | None:
    for source in case.sources:
        for given in filter(None, (keyword(call, "reduction") for call in source.calls)):
            if not is_written_out(case, source, given.value):
                return f"It suits the reduction that this run used, but {source.where(given)} can choose another."
    return None


def constructions(case: Case, source: Source, criterion: cst.CSTNode, sight: Sight) -> list[cst.Call]:
    found = (origin for _, origin in origins(case.sources, source, criterion))
    return [origin for origin in found if isinstance(origin, cst.Call) and last_name(origin) == sight.short_name]


def other_loss(case: Case, source: Source, function: cst.CSTNode, sight: Sight) -> str | None:
    found = origins(case.sources, source, function)
    built = constructions(case, source, function, sight)
    found = [place for place in found if last_name(place[1]) != "None"]
    if len(found) == 1 and sight.kind != "module":
        ((_, origin),) = found
        others = [] if isinstance(origin, cst.Lambda | cst.Name | cst.Attribute) or built else found
    else:
        differ = len(built) > 1 and any(keyword(call, "reduction") for call in built)
        others = [place for place in found if place[1] not in built or differ]
    if not others:
        return None
    where = others[0][0].where(others[0][1])
    return f"It suits the {sight.short_name} that this run used, but {where} can choose another loss."


def half_precision(case: Case) -> str | None:
    casts = (s.where(call) for s in case.sources for call in s.calls if last_name(call) == "half" and not call.args)
    return next((f"A sum of losses can overflow in float16, which {where} can bring in." for where in casts), None)


def other_way(case: Case, sight: Sight, is_model: bool = False) -> str | None:
    """A setting that makes a function of the script's reduce its loss in another way, or brings in class weights."""
    for source in case.files.sources([sight.code_at.file] if sight.code_at else []):
        functions = source.functions
        start = [found for found in functions if sight.code_at and source.lines(found)[0] >= sight.code_at.line][:1]
        for other, function in _with_callees(case, [(source, found) for found in start]):
            choices = [*_reducing_branches(case, other, function, is_model), *_class_weights(case, other, function)]
            if choices:
                return (
                    f"It suits the loss as this run computed it, but {other.where(choices[0])} can choose another way."
                )
    return None


def _with_callees(case: Case, functions: list[tuple[Source, cst.FunctionDef]]) -> list[tuple[Source, cst.FunctionDef]]:
    for _, function in functions:
        called = (found for call in walk(function, cst.Call) for found in flow.definitions(case.sources, call))
        functions += [found for found in dict.fromkeys(called) if found not in functions]
    return functions


def _reducing_branches(case: Case, source: Source, function: cst.FunctionDef, is_model: bool) -> Iterator[cst.CSTNode]:
    """A model has many branches, so there only a mean or a sum of everything counts."""
    branches: list[cst.If | cst.IfExp] = [*walk(function, cst.If), *walk(function, cst.IfExp)]
    for branch in branches:
        calls = [call for call in walk(branch, cst.Call) if not is_model or not call.args]
        reduces = any(word in last_name(call).lower() for call in calls for word in _REDUCING)
        if reduces and not all(is_written_out(case, source, setting) for setting in _settings(source, branch.test)):
            yield branch


def _class_weights(case: Case, source: Source, function: cst.FunctionDef) -> Iterator[cst.CSTNode]:
    """Those that are None in one run and a tensor in another."""
    for call in walk(function, cst.Call):
        given = keyword(call, "weight") or keyword(call, "pos_weight")
        if given and any(word in last_name(call) for word in ("loss", "entropy")):
            found = origins(case.sources, source, given.value)
            if len({last_name(origin) == "None" for _, origin in found}) > 1:
                yield given


def _settings(source: Source, test: cst.BaseExpression) -> Iterator[cst.CSTNode]:
    """What a condition reads, but for shapes, types, the mode and which arguments were given."""
    for node in expressions_in(test):
        parent = source.parent(node)
        is_whole = root_of(node) is not None and not isinstance(parent, cst.Attribute | cst.Subscript)
        is_function = getattr(parent, "func", None) is node
        asks_for_none = isinstance(parent, cst.Comparison) and last_name(parent.comparisons[0].comparator) == "None"
        is_given = isinstance(node, cst.Name) and asks_for_none and not source.is_global(node)
        if is_whole and not (is_function or is_given) and last_name(node) not in _NO_SETTINGS:
            yield node
