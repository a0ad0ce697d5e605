"""Writes the helper that cuts a batch into micro-batches, with only the lines that the script's strategy needs."""

from __future__ import annotations

import libcst as cst

from dpdoctor.changes.training import strategy_of
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.source import Source

_DOCSTRING = "Yields the rows of each micro-batch, and their share of the batch."
_SIZES_OF_RANKS = """\
    sizes = [size]
    if {dist}.is_initialized():
        sizes *= {dist}.get_world_size()
        {dist}.all_gather_object(sizes, size)"""
_OVER_ALL_RANKS = """\
def {name}(count):
    if {dist}.is_initialized():
        count = count.cuda()
        {dist}.all_reduce(count)
    return count
"""


def define_micro_batches(case: Case, edit: Edit, user: cst.CSTNode, least_rows: int, defers_sync: bool) -> str:
    """Define the generator, and return its name."""
    # FSDP's ranks must make as many passes as each other. A port's loss is the mean over all ranks.
    asks_ranks = case.ported_to is not None or strategy_of(case) == "fsdp"
    most = ("min(sizes)" if asks_ranks else "size") + f" // {least_rows}" * (least_rows > 1)
    lines = [
        f"def {{name}}(size, count{', model' * defers_sync}):",
        f'    """{_DOCSTRING}"""',
        *([_SIZES_OF_RANKS.format(dist=edit.library("torch.distributed"))] if asks_ranks else []),
        f"    count = max(1, min(count, {most}))",
        "    for part in range(count):",
        "        start, end = size * part // count, size * (part + 1) // count",
    ]
    share = "(end - start) / size"
    if case.ported_to:
        lines.append("        rows_of_all = sum(each * (part + 1) // count - each * part // count for each in sizes)")
        share = "rows_of_all / sum(sizes)"
    if defers_sync:
        lines.append(f"        is_early = end < size and hasattr(model, {edit.literal('no_sync')})")
        lines.append(f"        with model.no_sync() if is_early else {edit.library('contextlib')}.nullcontext():")
    lines.append(f"{'    ' * defers_sync}        yield slice(start, end), {share}\n")
    return edit.helper("micro_batches", "\n".join(lines), user)


def earlier_count(source: Source, backward: cst.Call) -> cst.Integer | None:
    """Return the number of micro-batches in the loop that an earlier patch put around the call."""
    ours = {function.name.value for function in source.functions if function.get_docstring() == _DOCSTRING}
    for outer in source.around_in_body(backward):
        match outer:
            case cst.For(iter=cst.Call(func=cst.Name(name), args=[_, cst.Arg(cst.Integer() as count), *_])):
                if name in ours:
                    return count
    return None


def over_all_ranks(edit: Edit, user: cst.CSTNode, count: str) -> str:
    """Return the code that adds up a count over the ranks."""
    return f"{edit.helper('over_all_ranks', _OVER_ALL_RANKS, user, dist=edit.library('torch.distributed'))}({count})"
