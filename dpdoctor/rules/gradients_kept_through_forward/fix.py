"""Moves a late `zero_grad` before the forward pass, and takes out `set_to_none=False`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import libcst as cst

from dpdoctor.codemod import graphs, training
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.doubts import Doubts
from dpdoctor.codemod.syntax.editing import Edit, Replacement, replaced, with_arguments
from dpdoctor.codemod.syntax.flow import Place
from dpdoctor.codemod.syntax.source import HarmfulFix, Loop, NoPatch, Source, keyword, last_name, root_of, walk

# The first step has no gradients to keep.
_STEP = 2


def patches(case: Case) -> Iterator[Patch]:
    source, call = training.call_at(case, case.site, "zero_grad")
    statement = _clearing_statement(source, call)
    given = keyword(call, "set_to_none", 0)
    keeps_zeros = given is not None and last_name(given.value) != "True"
    changes: dict[cst.CSTNode, Replacement] = {call: with_arguments(call, [])} if keeps_zeros else {}
    step = _whole_step(case, source, call, statement) if keeps_zeros else []
    clearings = (found for trace in case.run.processes for found in trace.observations.clearings)
    is_late = any(found.site == case.site and found.is_late for found in clearings)
    if not is_late:
        if not keeps_zeros:
            raise NoPatch(f"It is not {source.where(call)} that gives set_to_none=False.")
        edit = Edit(source)
        edit.replace(call, with_arguments(call, []))
        doubts = partial(training.skipped_parameters, case, step)
        yield Patch("zero_grad frees the gradients.", edit.result(), _STEP, doubts)
        return
    passed = _passed(case, source, statement)
    # Those of other optimizers, right after it.
    moved = [statement]
    for later in source.siblings(statement)[1]:
        if not _only_clears(later):
            break
        moved.append(later)
    for line in moved:
        if store := training.rebinding(source, line, passed):
            raise NoPatch(f"{source.where(store)} sets what zero_grad is called on, after the forward pass.")
    for stays in (False, True):
        edit = Edit(source)
        edit.insert_before(passed[0], *(replaced(line, changes).with_changes(leading_lines=[]) for line in moved))
        for line in () if stays else moved:
            edit.remove(line, keep="above")
        edit.replace(call, changes.get(call, call))
        summary = "zero_grad frees the gradients before the forward pass."
        summary += " The later call stays, for what the lines between may add to them." * stays
        doubts = partial(_doubts, case, [(source, line) for line in passed], step, stays)
        yield Patch(summary, edit.result(), _STEP, doubts, has_narrower=not stays)


def _only_clears(statement: cst.CSTNode) -> bool:
    match statement:
        case cst.SimpleStatementLine(body=[cst.Expr(value=cst.Call(func=function))]):
            return last_name(function) == "zero_grad" and root_of(function) is not None
        case cst.For(iter=over, body=cst.IndentedBlock(body=[only]), orelse=None):
            return _only_clears(only) and all(last_name(call) == "values" for call in walk(over, cst.Call))
    return False


def _clearing_statement(source: Source, call: cst.Call) -> cst.BaseStatement:
    """Return the call's line, or the loop over optimizers that it is all of."""
    statement: cst.BaseStatement = source.own_line(call)
    if not _only_clears(statement):
        raise NoPatch(f"{source.where(call)} does more than call zero_grad.")
    loop = next((outer for outer in source.around_in_body(statement) if isinstance(outer, cst.For)), None)
    return loop if loop is not None and _only_clears(loop) else statement


def _passed(case: Case, source: Source, statement: cst.BaseStatement) -> Sequence[cst.BaseStatement]:
    """Return the statements that the call moves past."""
    passed = training.from_forward_pass(case, source, statement)
    if not passed:
        raise NoPatch(f"{source.where(statement)} is not in the forward pass's block, so it may not run each time.")
    for other, use in training.gradient_uses(graphs.with_named_callees(case, [(source, line) for line in passed])):
        raise HarmfulFix(f"{other.where(use)} can use gradients between the forward pass and zero_grad.")
    for jump in training.jumps(source, passed):
        # Nothing may then look for the gradients that used to outlast the jump.
        uses = training.gradient_uses((other, other.module) for other in case.sources)
        later = source.siblings(statement)[1]
        for other, use in uses:
            if other is not source or not any(source.holds(line, use) for line in later):
                raise NoPatch(f"{source.where(jump)} can skip zero_grad, and {other.where(use)} can use what it kept.")
    return passed


def _whole_step(case: Case, source: Source, call: cst.Call, statement: cst.BaseStatement) -> list[Place]:
    """Return the lines from the forward pass to the backward pass, if no code can miss a gradient of zeros."""
    if len(call.args) != 1 or last_name(call.args[0].value) != "False":
        raise NoPatch(f"set_to_none is not written out as False at {source.where(call)}.")
    for other in case.sources:
        for node in other.attributes:
            if node.attr.value in ("grad", "CUDAGraph", "make_graphed_callables"):
                raise HarmfulFix(f"{other.where(node)} may count on gradients that stay in place.")
    block = source.parent(statement)
    calls = list(walk(block, cst.Call))
    passes = [found for found in calls if last_name(found) == "backward"]
    steps = [(o, found) for o in case.sources for found in o.calls if training.is_optimizer_step(o, found)]
    if len(passes) != 1 or any(found not in calls for _, found in steps):
        raise NoPatch(f"The block at {source.where(statement)} is not one backward pass and its optimizer's step.")
    line = source.statement_of(passes[0])
    if source.parent(line) is not block or isinstance(line, Loop):
        raise NoPatch(f"The optimizer may step without the backward pass at {source.where(line)}.")
    return [(source, found) for found in (*training.from_forward_pass(case, source, line), line)]


def _doubts(case: Case, passed: list[Place], step: list[Place], stays: bool, coverage: Coverage) -> Iterator[str]:
    ran = {s.code(call.func) for s, line in passed for call in walk(line, cst.Call) if coverage.ran(s, call)}

    def harmless(source: Source, node: cst.CSTNode) -> bool:
        """Return whether the code calls only what ran, or is known to make no backward pass."""
        calls = ((o, c) for o, part in graphs.with_named_callees(case, [(source, node)]) for c in walk(part, cst.Call))
        return all(graphs.is_plain(o, c) or graphs.is_followed(case, c) or o.code(c.func) in ran for o, c in calls)

    judge, models = Doubts(case.sources, coverage, harmless), training.model_methods(case)
    code = judge.with_callees(passed)
    for source, use in training.gradient_uses(graphs.with_named_callees(case, [*code, *models])):
        yield f"{source.where(use)} can use gradients between the forward pass and zero_grad."
    if step:
        yield from training.skipped_parameters(case, step, coverage)
    if not stays:
        outside_models = (place for place in code if place not in models)
        yield from judge.unrun(outside_models, "it may make gradients that zero_grad no longer clears")
        yield from judge.other_callees(passed)
