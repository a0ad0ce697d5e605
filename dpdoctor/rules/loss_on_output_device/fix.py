"""Moves the loss into the replicas. Each returns its sums and counts, and the script divides the totals."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod.base import Case, Patch, witnessed
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.source import NoPatch, Source, expressions_in, last_name, root_of, walk
from dpdoctor.codemod.wrapping import Helper, rewrapped
from dpdoctor.rules.loss_on_output_device import assumptions
from dpdoctor.rules.loss_on_output_device.carrying import Carrier
from dpdoctor.rules.loss_on_output_device.slicing import Slice, slice_loss
from dpdoctor.rules.loss_on_output_device.terms import Term, Terms

_PURPOSE = "Computes the loss on each GPU, so that the outputs are not gathered on one."
_WIDEST = 100
_JUMPS = (cst.Continue, cst.Break, cst.Return)


def patches(case: Case) -> Iterator[Patch]:
    assert case.usage is not None
    source, call = case.wrapper_call(case.usage.typical.site)
    found = slice_loss(case, source, call)
    # Where a graph does not settle how a loss joins its samples, the proof does.
    for attempt in range(2):
        yield _patch(case, found, attempt)


def _patch(case: Case, found: Slice, attempt: int) -> Patch:
    assert case.usage is not None
    source, edit = found.source, Edit(found.source)
    carrier = Carrier(case, edit, found)
    writer = Terms(case, edit, carrier, attempt)
    terms = {call: writer.of(call, _prefix(source, call) if len(found.terms) > 1 else "") for call in found.terms}
    place = _place_of_call(found)

    body: list[cst.BaseStatement] = []
    for part in found.code:
        if isinstance(part, cst.Call):
            body += map(cst.parse_statement, terms[part].lines)
        else:
            # A comment above the call tells of the step, so it stays. The others move with their lines.
            is_first = part is found.lines[0]
            comments = [] if is_first else [line for line in part.leading_lines if line.comment]
            body.append(carrier.inside(part).with_changes(leading_lines=comments))
            edit.remove(part, keep="above" if is_first else "none")
    shape = ", ".join("1" * (case.usage.wrapper.dim + 1))
    returned = [name for term in terms.values() for name in (term.total, term.count) if name]
    body.append(cst.parse_statement("return " + ", ".join(f"{name}.reshape({shape})" for name in returned)))
    helper = Helper("ModelWithLoss", _PURPOSE, list(carrier.arguments), body, carrier.members)
    check, wrapper = rewrapped(case, edit, found.call, helper, source.code(found.call.func))

    own = _own_lines(found, place)
    names = {call: source.code(flow.partner(source, call) or call) for call in own}
    names |= {call: edit.name(f"{term.prefix or 'batch_'}loss") for call, term in terms.items() if call not in own}
    joined = {call: _joined(edit, term) for call, term in terms.items()}
    gathered = ", ".join(name for parts, _ in joined.values() for name in parts)
    split = [_call(source, f"{gathered} = {wrapper}", [code for code, _ in carrier.arguments.values()])]
    split += [f"{names[call]} = {code}" for call, (_, code) in joined.items()]
    whole = [_as_written(found, part, names) for part in found.code]
    checks = [check, *assumptions.checks(case, edit, found, carrier)]
    edit.insert_under_comments(place, _choice(source, checks, split, whole))
    for call in terms:
        if call in own:
            edit.remove(own[call], keep="above" if own[call] is found.lines[0] else "none")
        else:
            edit.replace(call, names[call])
    edit.forget(found.deleted)
    after: dict[cst.CSTNode, str] = {line: names[call] for call, line in own.items()}
    return Patch(
        "Each GPU computes the loss of its own chunk, and only sums and counts are gathered.",
        edit.result(),
        case.usage.typical.step,
        lambda coverage: assumptions.doubts(case, found, carrier, terms, coverage),
        keeps_outputs=False,
        joins_chunks=True,
        witnessed=witnessed(edit, [call for call in terms if call not in own], after),
    )


def _own_lines(found: Slice, place: cst.BaseStatement) -> dict[cst.Call, cst.BaseStatement]:
    """Return the terms that stand as `name = term` with only moved code above them. They keep their names."""
    source, own = found.source, {}
    for line in (line for line in [place, *source.siblings(place)[1]] if line not in found.moved):
        term = next((term for term in found.terms if source.parent(source.parent(term)) is line), None)
        if term is None or not isinstance(source.parent(term), cst.Assign):
            break
        if not isinstance(flow.partner(source, term), cst.Name):
            break
        own[term] = line
    return own


def _as_written(
    found: Slice, part: cst.SimpleStatementLine | cst.Call, names: dict[cst.Call, str]
) -> cst.BaseStatement:
    """Return the script's own code for a moved line or a term, with the comments that do not stay above the check."""
    if isinstance(part, cst.SimpleStatementLine):
        return part.with_changes(leading_lines=[])
    source = found.source
    line = source.own_line(part)
    assignment = cst.SimpleStatementLine([cst.Assign([cst.AssignTarget(cst.Name(names[part]))], part)])
    if source.code(assignment.body[0]) != source.code(line.body[0]):
        return assignment
    comments = [] if line is found.lines[0] else [above for above in line.leading_lines if above.comment]
    return line.with_changes(leading_lines=comments)


def _call(source: Source, start: str, arguments: list[str]) -> str:
    line = f"{start}({', '.join(arguments)})"
    return line if len(line) <= _WIDEST else f"{start}(\n{source.module.default_indent}{', '.join(arguments)}\n)"


def _choice(source: Source, checks: list[str], split: list[str], whole: list[cst.BaseStatement]) -> cst.If:
    test = " and ".join(checks)
    if len(test) > _WIDEST:
        indent = source.module.default_indent
        test = f"(\n{indent}" + f"\n{indent}and ".join(checks) + "\n)"
    choice = cst.ensure_type(cst.parse_statement(f"if {test}: pass"), cst.If)
    body = cst.IndentedBlock(list(map(cst.parse_statement, split)))
    return choice.with_changes(body=body, orelse=cst.Else(cst.IndentedBlock(whole)))


def _prefix(source: Source, term: cst.Call) -> str:
    """Return `aux_` for `aux_loss = term`."""
    target = flow.partner(source, term)
    stem = last_name(target).replace("loss", "").strip("_") if target else ""
    return f"{stem}_" if stem.isidentifier() else ""


def _joined(edit: Edit, term: Term) -> tuple[list[str], str]:
    """Return the names of what is gathered for a term, and the code that joins them."""
    sums = edit.name(f"{term.prefix}sums")
    if term.count is None:
        return [sums], f"{sums}.sum()"
    counts = edit.name(f"{term.prefix}counts")
    return [sums, counts], f"{sums}.sum() / {counts}.sum()"


def _place_of_call(found: Slice) -> cst.BaseStatement:
    """Return the first statement at which all that the replicas read has the value that it had where it stood."""
    source, lines = found.source, found.lines
    uses = [use for part in found.code for use in _references(source, part)]
    # By their places among the lines: where a value is read, and where it is changed by code that stays.
    changes = [
        (lines.index(source.statement_of(use)), place, store)
        for use in uses
        for store in (*flow.stores_to(source, use), *flow.changes_to(source, use))
        for place, line in enumerate(lines)
        if line not in found.moved and source.holds(line, store)
    ]
    obstacle: cst.CSTNode = lines[0]
    for place in range(lines.index(source.statement_of(found.terms[0])) + 1):
        crossed = [store for read, changed, store in changes if min(place, read) <= changed < max(place, read)]
        if not crossed:
            break
        obstacle = crossed[0]
    else:
        raise NoPatch(f"{source.where(obstacle)} changes `{source.code(obstacle)}` between the call and its loss.")
    last_term = lines.index(source.statement_of(found.terms[-1]))
    for line in lines[:last_term]:
        if any(any(walk(line, jump)) for jump in _JUMPS):
            raise NoPatch(f"{source.where(line)} can skip the loss, which the replicas would then compute for nothing.")
    if place and source.parent(lines[place]) is not source.parent(lines[0]):
        raise NoPatch(f"The loss needs `{source.code(obstacle)}`, which is made after the call's `with` block.")
    return lines[place]


def _references(source: Source, node: cst.CSTNode) -> list[cst.BaseExpression]:
    variables = set(source.variables)
    return [part for part in expressions_in(node) if root_of(part) in variables and not source.is_stored(part)]
