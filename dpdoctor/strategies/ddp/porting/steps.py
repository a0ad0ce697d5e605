"""Ports what surrounds a step: the totals that a training loop keeps, its batch size, and gradient accumulation."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod.syntax.source import Source, expressions_in, last_name, walk
from dpdoctor.strategies.ddp.porting.decisions import Decisions
from dpdoctor.strategies.ddp.porting.script import Script, outwards, reference

_COUNTS_SAMPLES = re.compile(r"\bsum\(|\.size\(0\)|\.size\(\)\[0\]|\.shape\[0\]|\blen\(")
_SHAPING = "empty expand FloatTensor full normal ones rand randint randn repeat reshape Tensor view zeros".split()


def add_up_totals(script: Script, source: Source, loop: cst.For, trains: str | None) -> None:
    """Sum over the ranks each total of the loop's that is later divided by the size of the whole data set.

    `trains` is the test of whether the loop was shared out, where it also validates.
    """
    additions = [found for found in walk(loop.body, cst.AugAssign) if isinstance(found.operator, cst.AddAssign)]
    totals = {found.target.value for found in additions if isinstance(found.target, cst.Name)}
    local = totals | {name.value for name in walk(loop.target, cst.Name)}
    divided = {
        name.value
        for statement in source.siblings(loop)[1]
        for division in walk(statement, cst.BinaryOperation)
        if isinstance(division.operator, cst.Divide) and _is_whole_size(source, division.right, local)
        for name in walk(division.left, cst.Name)
    }
    for name in sorted(totals & divided):
        terms = [_written_out(source, loop, found.value) for found in additions if last_name(found.target) == name]
        if all(_COUNTS_SAMPLES.search(term) and "/" not in term for term in terms):
            code = f"{name} = {script.helper('sum_over_ranks')}({name})"
            script.insert(source, loop, f"if {trains}:\n    {code}" if trains else code, after=True)


def _is_whole_size(source: Source, divisor: cst.CSTNode, local: set[str]) -> bool:
    code = source.code(divisor)
    counts_batches = re.search(r"(loader|batches|steps|iters?)\w*(\[\w+\])?\)*$", code, re.IGNORECASE)
    is_size = re.search(r"\blen\(|size|num|^n_", code)
    return bool(is_size) and not counts_batches and local.isdisjoint(name.value for name in walk(divisor, cst.Name))


def _written_out(source: Source, loop: cst.For, value: cst.CSTNode) -> str:
    """Return the code of the value, with that of the counts which it names."""
    names = {name.value for name in walk(value, cst.Name)}
    earlier = (found for found in walk(loop.body, cst.Assign) if last_name(found.targets[0].target) in names)
    return " ".join(
        [
            source.code(value),
            *(source.code(a.value) for a in earlier if "loss" not in source.code(a.targets[0]).lower()),
        ]
    )


def use_own_batch_size(script: Script, source: Source, loop: cst.CSTNode) -> None:
    """Give the rank's share where the loop takes the batch size from the settings, to shape or to check a tensor."""
    names = {name for found in script.facts.backward_passes for name in found.batch_sizes}
    stored = {name.value for name in walk(loop, cst.Name) if source.is_stored(name)}
    for node in expressions_in(loop):
        if last_name(node) in stored or reference(source, node) not in names or source.is_stored(node):
            continue
        around = [found for found in source.around(node) if source.holds(loop, found)]
        is_label = isinstance(node, cst.Name) and node not in source.variables
        call = next((found for found in around if isinstance(found, cst.Call)), None)
        test = next((found for found in around if isinstance(found, cst.Comparison)), None)
        is_checked = test is not None and _COUNTS_SAMPLES.search(source.code(test)) and "%" not in source.code(test)
        is_size = call is not None and last_name(call) in _SHAPING and not source.holds(call.func, node)
        if not is_label and (is_size or (is_checked and "loader" not in source.code(test or node))):
            script.pass_through(source, node, "per_rank")


def skip_needless_reductions(script: Script, decisions: Decisions) -> None:
    """Have DDP reduce gradients only in the pass before a step, where a plain test of counters says which that is."""
    facts = script.facts
    if facts.accumulation < 2 or len(facts.backward_passes) > 1 or "LazyDDP" in script.used_helpers:
        return
    source, backward = script.at(facts.backward_passes[0].stack[0])
    loop = next((found for found in outwards(source, backward) if isinstance(found, cst.For)), None)
    steps = [call for call in walk(source.body_of(backward), cst.Call) if last_name(call) == "step"]
    tests = [found for found in (loop.body.body if loop else ()) if any(source.holds(found, call) for call in steps)]
    calls = list(_wrapper_calls(script, source))
    if (
        loop is None
        or len(tests) != 1
        or len(calls) != 1
        or not isinstance(branch := tests[0], cst.If)
        or branch.orelse
    ):
        return
    forward = next((found for found in loop.body.body if source.holds(found, calls[0])), None)
    stored = {name.value for name in walk(loop.body, cst.Name) if source.is_stored(name)}
    stored |= {found.attr.value for found in walk(loop.body, cst.Attribute) if source.is_stored(found)}
    is_known_early = stored.isdisjoint(name.value for name in walk(branch.test, cst.Name))
    # A step after the loop would use what the last passes left unreduced.
    steps_elsewhere = any(not source.holds(branch, c) and "sched" not in source.code(c.func) for c in steps)
    reads_gradients = any(re.search(r"clip|\.grad\b", source.code(s)) for s in loop.body.body if s is not branch)
    if (
        forward
        and is_known_early
        and not (steps_elsewhere or reads_gradients)
        and decisions.is_steady(source, branch.test)
    ):
        model = source.code(calls[0].func)
        script.insert(source, forward, f"{model}.require_backward_grad_sync = {source.code(branch.test)}")


def _wrapper_calls(script: Script, source: Source) -> Iterator[cst.Call]:
    modules = script.facts.backward_passes[0].modules
    for site in {stack[0] for use in script.facts.wrappers for stack in use.calls}:
        calls = [call for other, call in script.calls_at(site) if other is source]
        wrapped = {name for name in modules if f"{name}.module" in modules}
        yield from (call for call in calls if reference(source, call.func) in wrapped)
