"""Turns `find_unused_parameters` on where DDP waits in vain, and off where it finds nothing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import libcst as cst

from dpdoctor.codemod import training
from dpdoctor.codemod.arguments import set_arguments, settings_call
from dpdoctor.codemod.base import Case, Patch, no_doubts
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.flow import Place
from dpdoctor.codemod.syntax.source import NoPatch, Source, keyword, last_name
from dpdoctor.strategies.ddp.reducers import Rank, by_wrapper

_NAME = "find_unused_parameters"
_SEARCHING = f"ddp_{_NAME}_true"


def patches(case: Case) -> Iterator[Patch]:
    ranks = [rank for wrapper in by_wrapper(case.run) for rank in wrapper]
    is_an_error = any(
        (found.rule, found.severity, (found.file, found.line)) == ("unused-parameters", "error", case.site)
        for found in case.run.findings
    )
    if not is_an_error:
        rank = next(rank for rank in ranks if rank.reducer.site == case.site)
        doubts = partial(training.skipped_parameters, case, list(_up_to_backward(case)))
        yield Patch("DDP does not search for unused parameters.", _switched(case, rank, False), doubts=doubts)
        return
    rank, missing = next((rank, rank.reducer.missing) for rank in ranks if rank.reducer.missing)
    if rank.reducer.static_graph or rank.reducer.finds_unused:
        raise NoPatch(f"{_NAME} {'is on already' if rank.reducer.finds_unused else 'does not go with static_graph'}.")
    for parameter in missing.parameters:
        if parameter.reason == "no-grad":
            raise NoPatch(f"{parameter.name} ran without gradients. If it is meant to train, {_NAME} would hide that.")
    summary = f"DDP searches for unused parameters. Those without a gradient, such as {missing.parameters[0].name}, "
    summary += "are not trained in that step."
    yield Patch(summary, _switched(case, rank, True), doubts=no_doubts, uncompared="the script fails without the patch")


def _switched(case: Case, rank: Rank, on: bool) -> dict[str, bytes]:
    if rank.framework is None:
        source, call = training.call_at(case, rank.reducer.site, "DistributedDataParallel")
    else:
        source, call = settings_call(case.sources, rank.framework)
    edit = Edit(source)
    if rank.framework in (None, "trainer"):
        _set(edit, call, f"ddp_{_NAME}" if rank.framework else _NAME, on)
    elif options := _options(
        case, "DistributedDataParallelKwargs" if rank.framework == "accelerate" else "DDPStrategy"
    ):
        edit = Edit(options[0])
        _set(edit, options[1], _NAME, on)
    elif rank.framework != "accelerate":
        _set_strategy(edit, call, on)
    elif keyword(call, "kwargs_handlers"):
        raise NoPatch(f"The Accelerator at {source.where(call)} has handlers already.")
    else:
        handler = f"{edit.library('accelerate')}.DistributedDataParallelKwargs({_NAME}={on})"
        set_arguments(edit, call, kwargs_handlers=f"[{handler}]")
    return edit.result()


def _options(case: Case, name: str) -> tuple[Source, cst.Call] | None:
    calls = [(source, call) for source in case.sources for call in source.calls if last_name(call) == name]
    if len(calls) > 1:
        raise NoPatch(f"The script calls {name} more than once.")
    return calls[0] if calls else None


def _set(edit: Edit, call: cst.Call, name: str, on: bool) -> None:
    given = keyword(call, name)
    if given and last_name(given.value) not in ("True", "False", "None"):
        raise NoPatch(
            f"Set `{edit.source.code(given.value)}`, which decides it at {edit.source.where(given)}, to {on}."
        )
    set_arguments(edit, call, **{name: str(on)})


def _set_strategy(edit: Edit, call: cst.Call, on: bool) -> None:
    given = keyword(call, "strategy")
    old = "auto" if given is None else given.value.raw_value if isinstance(given.value, cst.SimpleString) else ""
    if old not in ("auto", "ddp", f"ddp_{_NAME}_false", _SEARCHING):
        raise NoPatch(f"The strategy at {edit.source.where(call)} is not plain DDP, or is not written out.")
    set_arguments(edit, call, strategy=edit.literal(_SEARCHING if on else "ddp"))


def _up_to_backward(case: Case) -> Iterator[Place]:
    """Yield the script's own lines from a forward pass to its backward pass, or all of a function that has only one."""
    sites = {span.site for trace in case.run.processes for span in trace.spans if span.phase == "backward"}
    for site in filter(None, sites):
        source = case.files.source(site.file)
        for call in (call for call in source.calls_at(site.line) if "backward" in last_name(call)):
            blocks = (outer for outer in source.around_in_body(call) if isinstance(outer, cst.BaseStatement))
            for line in map(source.statement_of, blocks):
                if earlier := training.from_forward_pass(case, source, line):
                    yield from ((source, found) for found in (*earlier, line))
                    break
            else:
                is_one_line = any(isinstance(outer, cst.For | cst.While) for outer in source.around_in_body(call))
                yield source, source.statement_of(call) if is_one_line else source.body_of(call)
