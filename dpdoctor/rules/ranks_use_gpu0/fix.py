"""Loads a checkpoint to the host, or chooses the rank's GPU before anything uses one."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod import training
from dpdoctor.codemod.base import Case, Patch, no_doubts
from dpdoctor.codemod.process_group import is_conditional
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.source import NoPatch, Source, keyword, last_name, root_of, walk
from dpdoctor.rules.checkpoint_kept_on_gpu import fix as checkpoints


def patches(case: Case) -> Iterator[Patch]:
    source = case.files.source(case.site.file)
    calls = source.calls_at(case.site.line)
    if any(source.imported_name(call.func) == "torch.load" for call in calls):
        yield from checkpoints.patches(case)
        return
    if any(found.site == case.site for trace in case.run.processes for found in trace.observations.unpicklings):
        raise NoPatch("The tensors are inside an object, and only its readers can say whether they may be on the host.")
    if not calls:
        raise NoPatch(f"{case.site.file}:{case.site.line} makes no call.")
    body = source.body_of(calls[0])
    own = [call for call in source.calls if source.body_of(call) is body and not is_conditional(source, call)]
    later = next((call for call in own if source.imported_name(call.func) == "torch.cuda.set_device"), None)
    edit = Edit(source)
    line: cst.BaseStatement
    if later is not None:
        anchor, line = source.own_line(later), source.own_line(later).with_changes(leading_lines=[])
        needed: cst.CSTNode = later
        edit.remove(anchor, keep="above")
    elif any(last_name(call) == "set_device" for other in case.sources for call in other.calls):
        raise NoPatch("The script calls set_device in another function, or only at times.")
    else:
        wrapper, needed = _wrappers_gpu(source, own)
        anchor = source.own_line(wrapper)
        line = cst.parse_statement(f"{edit.library('torch')}.cuda.set_device({source.code(needed)})")
    block = [*source.siblings(anchor)[0], anchor]
    first = next((place for place, found in enumerate(block) if source.holds(found, calls[0])), None)
    if first is None or (later is not None and block[first] is anchor):
        raise NoPatch(f"{case.site.file}:{case.site.line} does not come before the line that knows the rank's GPU.")
    if store := training.rebinding(source, needed, block[first:]):
        raise NoPatch(f"The rank's GPU is not known before {source.where(store)}.")
    # As early as its argument allows, since a line before the finding's may open a context too.
    while first and _may_use_a_gpu(source, block[first - 1], needed):
        first -= 1
    edit.insert_before(block[first], line)
    named = [f"{other.where(node)} names GPU 0, which may now meet the rank's own." for other, node in _gpu0(case)]
    summary = "Each rank chooses its GPU before it uses one."
    yield Patch(summary, edit.result(), doubts=(lambda coverage: named) if named else no_doubts)


def _wrappers_gpu(source: Source, calls: list[cst.Call]) -> tuple[cst.Call, cst.BaseExpression]:
    """Return DDP's call, and the one GPU that it is given."""
    for call in calls:
        if source.imported_name(call.func).endswith("DistributedDataParallel"):
            match keyword(call, "device_ids", 1):
                case cst.Arg(value=cst.List(elements=[cst.Element(value=gpu)])) if root_of(gpu):
                    return call, gpu
    raise NoPatch("No line of this function says which GPU is the rank's.")


def _may_use_a_gpu(source: Source, statement: cst.BaseStatement, needed: cst.CSTNode) -> bool:
    """Return whether it names CUDA, and the rank's GPU can be chosen before it."""
    names_it = any(name.value == "cuda" for name in walk(statement, cst.Name)) or any(
        text.raw_value == "cuda" for text in walk(statement, cst.SimpleString)
    )
    return names_it and not training.rebinding(source, needed, [statement])


def _gpu0(case: Case) -> Iterator[tuple[Source, cst.CSTNode]]:
    for source in case.sources:
        yield from ((source, text) for text in walk(source.module, cst.SimpleString) if text.raw_value == "cuda:0")
        for call in (call for call in source.calls if last_name(call) in ("cuda", "to", "device")):
            yield from ((source, call) for arg in call.args if source.code(arg.value) == "0")
