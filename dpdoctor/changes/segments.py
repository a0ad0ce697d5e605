"""Finds the statements that turn a batch into a loss, which gradient accumulation repeats for each micro-batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from dpdoctor.changes.statements import calls_any, is_assignment
from dpdoctor.changes.training import backward_calls, forward_routes, unrun_forwards
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax.source import Block, Loop, NoPatch, Source, expressions_in, last_name, root_of, walk

_JUMPS = cst.Continue | cst.Break | cst.Return | cst.Yield


@dataclass(frozen=True)
class Backward:
    source: Source
    call: cst.Call
    statement: cst.SimpleStatementLine
    # What it starts from, without a scaler or a constant factor.
    loss: cst.BaseExpression


@dataclass(frozen=True)
class Segment:
    """Statements of one block, from a forward pass to the last one that the loss needs."""

    statements: list[cst.BaseStatement]
    # The statements that call a model.
    forwards: list[cst.BaseStatement]
    # Those that the loss needs, and those that can wait for the whole batch's results.
    repeated: list[cst.BaseStatement]
    deferred: list[cst.BaseStatement]


def the_backward(case: Case) -> Backward:
    found = backward_calls(case)
    if len(found) != 1:
        places = " and ".join(source.where(call) for source, call in found)
        raise NoPatch(f"The script calls backward at {places}." if found else "No line of the script calls backward.")
    source, call = found[0]
    statement = source.own_line(call)
    match call:
        case cst.Call(func=cst.Attribute(value=loss), args=[]):
            pass
        # As in Accelerate and Fabric.
        case cst.Call(func=cst.Attribute(value=owner), args=[cst.Arg(value=loss, keyword=None)]) if not _is_tensor(
            case, owner
        ):
            pass
        case _:
            raise NoPatch(f"{source.where(call)} gives backward arguments.")
    if getattr(statement.body[0], "value", None) is not call or not isinstance(statement.body[0], cst.Expr):
        raise NoPatch(f"{source.where(call)} does more than call backward.")
    return Backward(source, call, statement, _unscaled(case, loss))


def _is_tensor(case: Case, node: cst.CSTNode) -> bool:
    info = case.seen(node)
    return info is not None and info.kind == "tensor"


def _unscaled(case: Case, loss: cst.BaseExpression) -> cst.BaseExpression:
    match loss:
        case cst.Call(func=cst.Attribute(attr=cst.Name("scale")), args=[cst.Arg(value=inner)]):
            return _unscaled(case, inner)
        case cst.BinaryOperation(left=cst.Name() as inner, operator=cst.Divide(), right=cst.Integer()):
            return inner
    return loss


def variables_in(source: Source, node: cst.CSTNode) -> Iterator[cst.Name]:
    """Yield the variables in the order in which they are evaluated, with an assignment's targets after its value."""
    known = set(source.variables)
    names = [name for name in walk(node, cst.Name) if name in known]
    yield from sorted(names, key=lambda name: (source.start(source.statement_of(name)), is_bound(source, name)))


def is_bound(source: Source, name: cst.Name) -> bool:
    """Return whether the mention gives the variable a value without reading it."""
    return source.is_stored(name) and not isinstance(source.parent(name), cst.AugAssign)


def _changed_by(source: Source, statement: cst.CSTNode) -> set[str]:
    """Return the variables that the statement assigns, or changes in place."""
    targets = [node for node in expressions_in(statement) if source.is_stored(node)]
    methods = [call.func for call in walk(statement, cst.Call) if last_name(call).endswith("_")]
    names: set[str] = set()
    for node in (*targets, *methods):
        while isinstance(node, cst.Attribute | cst.Subscript):
            node = node.value
        names |= {node.value} if isinstance(node, cst.Name) else set()
    return names


def segments_of(case: Case, backward: Backward) -> list[Segment]:
    """Return a segment for each branch that ran a forward pass."""
    source, body = backward.source, backward.source.body_of(backward.call)
    forwards = set()
    for route in forward_routes(case):
        beside = [statement for other, statement in route if other is source and source.body_of(statement) is body]
        if not beside:
            raise NoPatch(f"The forward pass at {route[0][0].where(route[0][1])} is in another function than backward.")
        forwards.add(beside[0])
    _check_other_branches(case, backward, list(forwards))
    segments: list[Segment] = []
    for forward in sorted(forwards, key=source.start):
        if source.start(forward) > source.start(backward.statement):
            raise NoPatch(f"The forward pass at {source.where(forward)} comes after the call of backward.")
        if segments and (
            forward is backward.statement or any(source.holds(s, forward) for s in segments[-1].statements)
        ):
            segments[-1].forwards.append(forward)
            continue
        statements = _statements_from(backward, forward)
        repeated = _needed(backward, statements)
        segments.append(Segment(statements, [forward], repeated, [s for s in statements if s not in repeated]))
        _check(case, backward, segments[-1])
    return segments


def _check_other_branches(case: Case, backward: Backward, forwards: list[cst.BaseStatement]) -> None:
    """Refuse where a later step may take a branch that did not run, and would need the whole batch's memory."""
    source = backward.source
    for other in unrun_forwards(case, source, backward.call, forwards):
        loops = [outer for outer in source.around_in_body(other) if isinstance(outer, Loop)]
        changing = _changed_by(source, loops[-1]) if loops else set()
        for choice, _ in _branches(source, other):
            names = {name.value for name in variables_in(source, choice.test)}
            if not source.holds(choice, backward.call) and (names & changing or "rand" in source.code(choice.test)):
                raise NoPatch(f"The forward pass at {source.where(other)} did not run, and may in a later step.")


def _statements_from(backward: Backward, forward: cst.BaseStatement) -> list[cst.BaseStatement]:
    source, wanted = backward.source, {name.value for name in variables_in(backward.source, backward.loss)}
    statements: list[cst.BaseStatement] = []
    outer = (found for found in source.around_in_body(forward) if isinstance(source.parent(found), Block))
    for level in (forward, *outer):
        assert isinstance(level, cst.BaseStatement)
        if source.holds(level, backward.call):
            break
        if isinstance(level, Loop | cst.Try):
            raise NoPatch(f"The forward pass at {source.where(forward)} is in a loop or a try, and backward is not.")
        later = [s for s in source.siblings(level)[1] if source.lines(s)[-1] < source.lines(backward.statement)[0]]
        changing = [place for place, s in enumerate(later) if wanted & _changed_by(source, s)]
        if changing or not statements or isinstance(level, cst.With):
            statements = [level, *later[: changing[-1] + 1 if changing else 0]]
    return _with_sums_begun(source, statements)


def _with_sums_begun(source: Source, statements: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
    """Take in a line such as `loss = 0` right above, so that each micro-batch begins its own sum."""
    earlier = list(source.siblings(statements[0])[0]) if statements else []
    while earlier and is_assignment(earlier[-1]) and not any(walk(earlier[-1], cst.Call)):
        is_constant = all(source.is_stored(name) for name in variables_in(source, earlier[-1]))
        if not is_constant or not any(_changed_by(source, earlier[-1]) & _changed_by(source, s) for s in statements):
            break
        statements = [earlier.pop(), *statements]
    return statements


def _needed(backward: Backward, statements: Sequence[cst.BaseStatement]) -> list[cst.BaseStatement]:
    source = backward.source
    wanted = {name.value for name in variables_in(source, backward.loss)}
    needed: list[cst.BaseStatement] = []
    for statement in reversed(statements):
        if wanted & _changed_by(source, statement):
            needed.insert(0, statement)
            wanted |= {name.value for name in variables_in(source, statement)}
    return needed


def _check(case: Case, backward: Backward, segment: Segment) -> None:
    """Raise NoPatch unless the needed statements only compute, and the others can wait."""
    source = backward.source
    for statement in segment.repeated:
        for part in walk(statement, cst.BaseSmallStatement):  # type: ignore[type-abstract]
            is_in_place = isinstance(part, cst.Expr) and last_name(part.value).endswith("_")
            if not (is_assignment(part) or is_in_place or isinstance(part, cst.Assert | cst.Pass | cst.Raise)):
                raise NoPatch(f"{source.where(part)} would run for each micro-batch.")
        for target in walk(statement, cst.Attribute):
            if source.is_stored(target):
                raise NoPatch(f"{source.where(target)} would leave only a micro-batch's {source.code(target)}.")
    for call in (call for statement in (*segment.repeated, backward.loss) for call in walk(statement, cst.Call)):
        info = case.seen(call.func)
        is_criterion = info is not None and info.kind == "module" and not _calls_a_model(source, segment, call)
        if (result := case.seen(call)) is not None and result.compares_samples:
            raise NoPatch(f"The loss at {source.where(call)} compares samples, so micro-batches would change it.")
        if info is not None and info.does_more and (info.kind == "callable" or is_criterion):
            raise NoPatch(f"{source.where(call)} calls code that stores or reports something for each micro-batch.")
    for statement in segment.deferred:
        later = [s for s in segment.repeated if source.start(s) > source.start(statement)]
        read = {name.value for name in variables_in(source, statement)}
        hides_clearing = calls_any(statement, "zero_grad") and not isinstance(statement, cst.SimpleStatementLine)
        if statement in segment.forwards or hides_clearing or any(read & _changed_by(source, s) for s in later):
            raise NoPatch(f"{source.where(statement)} cannot wait until all micro-batches have run.")


def _calls_a_model(source: Source, segment: Segment, call: cst.Call) -> bool:
    return any(source.holds(forward, call) for forward in segment.forwards)


def clearings(backward: Backward, segment: Segment) -> list[cst.SimpleStatementLine]:
    """Return the `zero_grad` lines after the forward pass, which must move above it as backward does."""
    source, lines = backward.source, backward.source.lines(backward.statement)
    if not segment.statements:
        return []
    first, found = source.lines(segment.statements[0])[0], []
    for line in walk(source.body_of(backward.call), cst.SimpleStatementLine):
        if not first <= source.lines(line)[0] < lines[0] or _in_another_branch(source, line, backward.call):
            continue
        if _in_another_branch(source, line, segment.statements[0]):
            continue
        if calls_any(line, "zero_grad"):
            found.append(source.own_line(line))
        elif any(walk(line, _JUMPS)):  # type: ignore[arg-type]
            raise NoPatch(f"{source.where(line)} can skip the backward pass after seeing the whole batch's loss.")
        elif calls_any(line, "step", "grad", "register_hook") or "grad" in map(last_name, walk(line, cst.Attribute)):
            raise NoPatch(f"{source.where(line)} must run between the forward and the backward pass.")
    return found


def _in_another_branch(source: Source, one: cst.CSTNode, other: cst.CSTNode) -> bool:
    first, second = (dict(_branches(source, node)) for node in (one, other))
    return any(first[choice] != second[choice] for choice in first.keys() & second.keys())


def _branches(source: Source, node: cst.CSTNode) -> list[tuple[cst.If, bool]]:
    """Return each `if` around the node, from the outermost in, and whether its test holds there."""
    choices = [outer for outer in source.around_in_body(node) if isinstance(outer, cst.If)]
    return [(choice, source.holds(choice.body, node)) for choice in reversed(choices)]


def condition_for(source: Source, moved: cst.CSTNode, anchor: cst.CSTNode) -> str | None:
    """Return the code of what must hold for a statement to run, once it is moved up beside the anchor."""
    given = {(source.code(choice.test), holds) for choice, holds in _branches(source, anchor)}
    between = range(source.lines(anchor)[0], source.lines(moved)[0])
    changed = {name.value for name in source.variables if source.is_stored(name) and source.lines(name)[0] in between}
    for outer in source.around_in_body(moved):
        if isinstance(outer, Loop | cst.Try | cst.With) and not source.holds(outer, anchor):
            raise NoPatch(f"{source.where(moved)} is in a block that the forward pass is not in.")
    tests = []
    for choice, holds in _branches(source, moved):
        code = source.code(choice.test)
        names = {name.value for name in variables_in(source, choice.test)}
        if not source.holds(choice, anchor) and (names & changed or any(walk(choice.test, cst.Call))):
            raise NoPatch(f"The test at {source.where(choice)} may need the whole batch's results.")
        if (code, holds) not in given:
            is_simple = root_of(choice.test) is not None or isinstance(choice.test, cst.Comparison)
            tests.append(f"{'' if holds else 'not '}{code if is_simple else f'({code})'}")
    return " and ".join(tests) or None
