"""Enters autocast in the replicas' threads, with the type that the caller asked for."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.analysis.correctness.inspected import Inspected, inspected
from dpdoctor.fixes.base import Case, Patch
from dpdoctor.fixes.syntax.editing import Edit
from dpdoctor.fixes.syntax.source import NoPatch, keyword, last_name
from dpdoctor.fixes.wrapping import construction

_SUBCLASS = '''\
class {name}({base}):
    """Hands the caller's autocast type to the replicas' threads, which would take float16."""

    def parallel_apply(self, replicas, inputs, kwargs):
        dtype, enabled = {torch}.get_autocast_dtype({cuda}), {torch}.is_autocast_enabled()
        replicas = [{torch}.autocast({cuda}, dtype, enabled)(replica) for replica in replicas]
        return super().parallel_apply(replicas, inputs, kwargs)
'''


def patches(case: Case) -> Iterator[Patch]:
    each = next(each for each in inspected(case.run) if each.seen.site == case.site and each.seen.float16_layer)
    step = min(call.step for call in each.trace.calls if call.site == case.site)
    if changes := _in_forward(case):
        yield Patch("The model's forward enters autocast to bfloat16 itself.", changes, step)
    yield Patch("The wrapper hands the caller's autocast type to its replicas.", _in_wrapper(case, each), step)


def _in_forward(case: Case) -> dict[str, bytes] | None:
    """Only where bfloat16 is all that the script can ask for."""
    asked = [keyword(call, "dtype", 1) for s in case.sources for call in s.calls if last_name(call) == "autocast"]
    if not asked or not all(
        dtype and isinstance(dtype.value, cst.Attribute) and last_name(dtype.value) == "bfloat16" for dtype in asked
    ):
        return None
    try:
        sight = case.seen(case.wrapper_call(case.site)[1].func)
        if sight is None or sight.code_at is None:
            return None
        edit, line = Edit(case.files.source(sight.code_at.file)), sight.code_at.line
        torch = edit.library("torch")
    except NoPatch:
        return None
    functions = edit.source.functions
    forward = next((found for found in functions if edit.source.lines(found)[0] == line and not found.decorators), None)
    if forward is None or not isinstance(forward.body, cst.IndentedBlock):
        return None
    documented = forward.get_docstring() is not None
    docstring, statements = forward.body.body[:documented], forward.body.body[documented:]
    manager = f"{torch}.autocast({edit.literal('cuda')}, dtype={torch}.bfloat16, enabled={torch}.is_autocast_enabled())"
    why = cst.EmptyLine(
        comment=cst.Comment("# DataParallel tells its threads whether autocast is on, but not its type.")
    )
    block = cst.With([cst.WithItem(cst.parse_expression(manager))], cst.IndentedBlock(statements), leading_lines=[why])
    edit.replace(forward.body, forward.body.with_changes(body=[*docstring, block]))
    return edit.result()


def _in_wrapper(case: Case, each: Inspected) -> dict[str, bytes]:
    built = construction(case, each.wrapper.site if each.wrapper else None)
    if built is None or last_name(built[1]) != "DataParallel":
        raise NoPatch("The script does not build this wrapper as a plain DataParallel.")
    source, call = built
    edit = Edit(source)
    name, base = edit.name("AutocastDataParallel"), f"{edit.library('torch.nn')}.DataParallel"
    code = _SUBCLASS.format(name=name, base=base, torch=edit.library("torch"), cuda=edit.literal("cuda"))
    edit.define(cst.parse_statement(code), call)
    edit.replace(call.func, name)
    return edit.result()
