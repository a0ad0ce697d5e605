"""Finds code between a batch and its loss whose result for one sample depends on the others."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax.source import NoPatch, Source, expressions_in, keyword, last_name

# These keep the shape, and mix the samples unless they are given another dimension. By the place of that argument.
_MIX_ALONG = {"roll": 1, "flip": 0, "cumsum": 0, "softmax": 0, "log_softmax": 0, "sort": 0, "argsort": 0}
_ALWAYS_MIX = {"randperm", "cdist", "pdist", "cov", "corrcoef", "flipud", "all_gather"}
_PRODUCTS = {"matmul", "mm"}


def check_per_sample(case: Case, source: Source, nodes: Sequence[cst.CSTNode], rows: int) -> None:
    """Raise NoPatch if the nodes compare samples, or take a statistic of the batch that has no gradient."""
    for node in (node for outer in nodes for node in expressions_in(outer)):
        info = case.seen(node)
        if (info is not None and info.compares_samples) or _mixes(case, source, node, rows):
            raise NoPatch(f"The loss at {source.where(node)} compares samples, so micro-batches would change it.")


def _sizes(case: Case, node: cst.CSTNode) -> tuple[int, ...] | None:
    info = case.seen(node)
    return info.shape.sizes if info is not None and info.shape is not None else None


def _operands(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    if isinstance(node, cst.Call):
        yield from [node.func.value] if isinstance(node.func, cst.Attribute) else []
        yield from (arg.value for arg in node.args)
    elif isinstance(node, cst.BinaryOperation):
        yield from (node.left, node.right)
    elif isinstance(node, cst.Comparison):
        yield from (node.left, *(part.comparator for part in node.comparisons))
    elif isinstance(node, cst.Subscript):
        yield node.value


def _mixes(case: Case, source: Source, node: cst.CSTNode, rows: int) -> bool:
    if isinstance(node, cst.Call) and last_name(node) in _ALWAYS_MIX:
        return True
    # The port to DDP gathers the ranks' outputs for a loss that needs them all.
    if isinstance(node, cst.Call) and re.search(r"ddp_utils\d*\.gather$", source.code(node.func)):
        return True
    given = [sizes for operand in _operands(node) if (sizes := _sizes(case, operand))]
    if not any(sizes[0] == rows for sizes in given):
        return False
    if isinstance(node, cst.Call) and last_name(node) in _MIX_ALONG:
        is_method = _sizes(case, next(_operands(node))) is not None and isinstance(node.func, cst.Attribute)
        dim = keyword(node, "dims") or keyword(node, "dim", _MIX_ALONG[last_name(node)] + (not is_method))
        is_last_by_default = last_name(node) in ("sort", "argsort", "softmax", "log_softmax")
        code = source.code(dim.value).strip("[(,)]") if dim else "-1" if is_last_by_default else "0"
        return code == "0" or len(given[0]) == 1
    if isinstance(node, cst.Subscript) and len(node.slice) == 1:
        # A permutation, or a selection.
        return _sizes(case, getattr(node.slice[0].slice, "value", node.slice[0])) is not None or _lost_rows(
            case, node, rows
        )
    is_product = last_name(node) in _PRODUCTS or isinstance(getattr(node, "operator", None), cst.MatrixMultiply)
    if _sizes(case, node) == (rows, rows) and len(given) == 2:
        is_outer = (rows, 1) in given and given[0] != given[1] and (rows, rows) not in given
        return is_outer or (
            is_product and all(_is_computed(case, operand) for operand in _operands(node) if _sizes(case, operand))
        )
    return _lost_rows(case, node, rows)


def _is_computed(case: Case, node: cst.CSTNode) -> bool:
    return all(info is None or info.short_name != "Parameter" for info in map(case.seen, expressions_in(node)))


def _lost_rows(case: Case, node: cst.CSTNode, rows: int) -> bool:
    """Return whether a tensor made of the batch has no row for each sample, and is no loss either."""
    info = case.seen(node)
    if info is None or info.shape is None or any(size and size % rows == 0 for size in info.shape.sizes):
        return False
    return not info.reductions
