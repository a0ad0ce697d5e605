"""Finds what another run of the script, with other flags, could do otherwise than this one did."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.fixes.base import Case
from dpdoctor.fixes.syntax import flow
from dpdoctor.fixes.syntax.origins import origins
from dpdoctor.fixes.syntax.source import Source, expressions_in, keyword, last_name, root_of, walk
from dpdoctor.record.proof import Sight

_REDUCING = ("sum", "mean", "max", "topk", "sort", "norm", "std", "loss", "entropy")


def is_written_out(case: Case, source: Source, node: cst.CSTNode) -> bool:
    """It has one value in every run, which stands in the source."""
    found = origins(case.sources, source, node)
    names = (name.value for _, origin in found for name in walk(origin, cst.Name))
    return len({other.code(origin) for other, origin in found}) <= 1 and set(names) <= {"True", "False"}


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


def other_branch(case: Case, sight: Sight) -> str | None:
    """A setting that makes a loss function of the script's reduce in another way."""
    for source in case.files.sources([sight.code_at.file] if sight.code_at else []):
        functions = walk(source.module, cst.FunctionDef)
        start = [found for found in functions if sight.code_at and source.lines(found)[0] >= sight.code_at.line][:1]
        for other, branch in _branches(case, [(source, found) for found in start]):
            reduces = any(word in last_name(call).lower() for call in walk(branch, cst.Call) for word in _REDUCING)
            if reduces and not all(is_written_out(case, other, setting) for setting in _settings(other, branch.test)):
                return f"It suits the loss as this run computed it, but {other.where(branch)} can choose another way."
    return None


def _branches(
    case: Case, functions: list[tuple[Source, cst.FunctionDef]]
) -> Iterator[tuple[Source, cst.If | cst.IfExp]]:
    for source, function in functions:
        yield from ((source, branch) for branch in walk(function, cst.If))
        yield from ((source, branch) for branch in walk(function, cst.IfExp))
        called = (found for call in walk(function, cst.Call) for found in flow.definitions(case.sources, call))
        functions += [found for found in dict.fromkeys(called) if found not in functions]


def _settings(source: Source, test: cst.BaseExpression) -> Iterator[cst.CSTNode]:
    """What a condition reads, but for the shapes and types of tensors."""
    for node in expressions_in(test):
        parent = source.parent(node)
        is_whole = root_of(node) is not None and not isinstance(parent, cst.Attribute | cst.Subscript)
        is_function = getattr(parent, "func", None) is node
        if is_whole and not is_function and last_name(node) not in ("ndim", "dtype", "None", "True", "False"):
            yield node
