"""Moves the loss into the replicas. Each returns its sums and counts, and the script divides the totals."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.fixes import choices
from dpdoctor.fixes.base import Case, Patch, witnessed
from dpdoctor.fixes.loss.carrying import Carrier
from dpdoctor.fixes.loss.slicing import Slice, slice_loss
from dpdoctor.fixes.loss.terms import Term, Terms
from dpdoctor.fixes.syntax import flow
from dpdoctor.fixes.syntax.editing import Edit
from dpdoctor.fixes.syntax.source import NoPatch, Source, expressions_in, last_name, root_of, walk
from dpdoctor.fixes.wrapping import Helper, add_wrapper

_PURPOSE = "Computes the loss on each GPU, so that the outputs are not gathered on one."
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
    helper = Helper("with_loss", _PURPOSE, list(carrier.arguments), body, carrier.members)
    wrapper = add_wrapper(case, edit, found.call, helper, place)

    invocation = f"{wrapper}({', '.join(code for code, _ in carrier.arguments.values())})"
    gathered = [name for call, term in terms.items() for name in _join(edit, call, term)]
    edit.insert_under_comments(place, cst.parse_statement(f"{', '.join(gathered)} = {invocation}"))
    edit.forget(found.deleted)
    reasons = (*(term.unsafe for term in terms.values()), *_doubts(case, found))
    summary = "Each GPU computes the loss of its own chunk, and only sums and counts are gathered."
    return Patch(
        summary, edit.result(), case.usage.typical.step, next(filter(None, reasons), None), keeps_outputs=False,
        joins_chunks=True, witnessed=witnessed(edit, found.terms),
    )  # fmt: skip


def _doubts(case: Case, found: Slice) -> Iterator[str | None]:
    """About the script's own functions, which now run on each chunk."""
    for call in (call for part in found.code for call in walk(part, cst.Call) if found.depends_on_outputs(call)):
        sight = case.seen(call.func)
        if call is not found.call and sight is not None and sight.code_at is not None:
            if sight.does_more:
                raise NoPatch(f"The function called at {found.source.where(call)} keeps or reports something.")
            yield choices.other_reduction(case) or choices.other_way(case, sight)
    yield choices.half_precision(case)


def _prefix(source: Source, term: cst.Call) -> str:
    """`aux_` for `aux_loss = term`."""
    target = flow.partner(source, term)
    stem = last_name(target).replace("loss", "").strip("_") if target else ""
    return f"{stem}_" if stem.isidentifier() else ""


def _join(edit: Edit, call: cst.Call, term: Term) -> list[str]:
    """Puts the joined value in the term's place, and returns the names of what is gathered for it."""
    source = edit.source
    sums = edit.name(f"{term.prefix}sums")
    if term.count is None:
        edit.replace(call, f"{sums}.sum()")
        return [sums]
    counts = edit.name(f"{term.prefix}counts")
    quotient = f"{sums}.sum() / {counts}.sum()"
    stands_alone = isinstance(source.parent(call), cst.BaseSmallStatement | cst.Arg | cst.Element)
    edit.replace(call, quotient if stands_alone else f"({quotient})")
    return [sums, counts]


def _place_of_call(found: Slice) -> cst.BaseStatement:
    """The first statement at which everything that the replicas read has the value that it had where it stood."""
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
