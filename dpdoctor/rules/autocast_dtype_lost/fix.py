"""Enters autocast in the replicas' threads, with the type that the caller asked for."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod.autocast import hand_on_dtype
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.doubts import Doubts
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.source import NoPatch, Source, last_name, walk
from dpdoctor.codemod.wrapping import construction
from dpdoctor.strategies.dp.inspected import inspected_passes

# After these, a value no longer has the type that the replicas computed in.
_HAVE_THEIR_OWN_TYPE = {"float", "double", "long", "item", "tolist", "argmax", "argmin", "size", "shape", "backward"}


def patches(case: Case) -> Iterator[Patch]:
    each = next(
        each for each in inspected_passes(case.run) if each.record.site == case.site and each.record.float16_layer
    )
    step = min(call.step for call in each.trace.calls if call.site == case.site)
    built = construction(case, each.wrapper.site if each.wrapper else None)
    if built is None:
        raise NoPatch("The script does not build this wrapper itself.")
    source, call = built
    edit = Edit(source)
    hand_on_dtype(edit, [call])
    summary = "The wrapper hands the caller's autocast type to its replicas."
    yield Patch(summary, edit.result(), step, lambda coverage: _doubts(case, last_name(call), coverage))


def _doubts(case: Case, base: str, coverage: Coverage) -> Iterator[str]:
    judge = Doubts(case.sources, coverage)
    source = case.files.source(case.site.file)
    calls = [call for call in source.calls_at(case.site.line) if case.calls_wrapper(call)]
    forward = [place for call in calls or source.calls_at(case.site.line) for place in coverage.callees(source, call)]
    yield from judge.unrun(forward, "with the patch it computes in another type")
    yield from judge.other_callees([*((source, call) for call in calls), *forward])

    def stops(source: Source, node: cst.CSTNode) -> bool:
        info = case.seen(node) if isinstance(node, cst.Call) else None
        is_wide = info is not None and info.shape is not None and "float16" not in info.shape.dtype
        return is_wide or last_name(node) in _HAVE_THEIR_OWN_TYPE

    names = {source.code(call.func) for call in calls}
    for other in case.sources:
        for call in (
            call for call in other.calls if other.code(call.func) in names and _is_under_autocast(other, call)
        ):
            readers = (
                place for place in flow.spread(case.sources, (other, call), stops) if isinstance(place[1], cst.Call)
            )
            unrun = [(there, node) for there, node in readers if node is not call and not coverage.ran(there, node)]
            yield from judge.unrun(unrun, "with the patch it is given another type")
        for test in walk(other.module, cst.Comparison):
            named = [*map(last_name, walk(test, cst.Name)), *(text.raw_value for text in walk(test, cst.SimpleString))]
            if base in named and "isinstance" not in named:
                yield f"{other.where(test)} asks for the wrapper's exact class, which the patch changes."


def _is_under_autocast(source: Source, node: cst.CSTNode) -> bool:
    items = (item for outer in source.around(node) if isinstance(outer, cst.With) for item in outer.items)
    return any(last_name(item.item) == "autocast" for item in items)
