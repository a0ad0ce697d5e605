"""Moves the loss into the replicas. Each returns its sums and counts, and the script divides the totals."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import libcst as cst

from dpdoctor.codemod.base import Case, Patch, witnessed
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit, replaced
from dpdoctor.codemod.syntax.source import NoPatch, Source, called, expressions_in, last_name, root_of, walk
from dpdoctor.codemod.wrapping import Helper, rewrapped
from dpdoctor.rules.loss_on_output_device import assumptions
from dpdoctor.rules.loss_on_output_device.carrying import Carrier
from dpdoctor.rules.loss_on_output_device.metrics import Metric
from dpdoctor.rules.loss_on_output_device.slicing import JUMPS, Slice, slice_loss
from dpdoctor.rules.loss_on_output_device.terms import Term, Terms

_PURPOSE = "Computes the loss on each GPU, so that the outputs are not gathered on one."
_WIDEST = 100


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
    metrics: dict[cst.CSTNode, Metric] = {metric.node: metric for metric in found.metrics}
    steps = sorted([*found.code, *metrics], key=source.start)
    results = {node: carrier.local("predictions") for node in metrics}

    body: list[cst.BaseStatement] = []
    for part in steps:
        if part in metrics:
            body.append(cst.parse_statement(f"{results[part]} = {_code_of(source, metrics[part])}"))
        elif isinstance(part, cst.Call):
            body += map(cst.parse_statement, terms[part].lines)
        elif isinstance(part, cst.SimpleStatementLine):
            # A comment above the call tells of the step, so it stays. The others move with their lines.
            is_first = part is found.lines[0]
            comments = [] if is_first else [line for line in part.leading_lines if line.comment]
            body.append(carrier.inside(part).with_changes(leading_lines=comments))
            edit.remove(part, keep="above" if is_first else "none")
    shape = ", ".join("1" * (case.usage.wrapper.dim + 1))
    returned = [name for term in terms.values() for name in (term.total, term.count) if name]
    kept = [name.value for name in found.kept]
    returned = [*(f"{name}.reshape({shape})" for name in returned), *results.values(), *kept]
    body.append(cst.parse_statement("return " + ", ".join(returned)))
    helper = Helper("ModelWithLoss", _PURPOSE, list(carrier.arguments), body, carrier.members)
    check, wrapper = rewrapped(case, edit, found.call, helper, source.code(called(found.call)))

    own = _own_lines(found, place)
    names = {call: source.code(flow.partner(source, call) or call) for call in own}
    names |= {call: edit.name(f"{term.prefix or 'batch_'}loss") for call, term in terms.items() if call not in own}
    joined = {call: _joined(edit, term) for call, term in terms.items()}
    named = {node: line for node in metrics if (line := _line_that_names(found, node))}
    outer = {node: source.code(flow.targets_of(line.body[0])[0]) for node, line in named.items()}
    outer = {node: outer.get(node) or edit.name("predictions") for node in metrics}
    parts = [f"({name})" if "," in name and name[0] != "(" else name for name in outer.values()]
    gathered = ", ".join([*(name for sums, _ in joined.values() for name in sums), *parts, *kept])
    split = [_call(source, f"{gathered} = {wrapper}", [code for code, _ in carrier.arguments.values()])]
    split += [f"{names[call]} = {code}" for call, (_, code) in joined.items()]
    whole: dict[cst.CSTNode, cst.BaseStatement] = {}
    for part in steps:
        if found.choice and source.holds(found.choice.statement, part):
            whole[found.choice.statement] = found.choice.statement.with_changes(leading_lines=[])
        elif part in metrics:
            whole[part] = cst.parse_statement(f"{outer[part]} = {_code_of(source, metrics[part])}")
        elif isinstance(part, cst.SimpleStatementLine | cst.Call):
            whole[part] = _as_written(found, part, names)
    checks = [*_tests_of(found), check, *assumptions.checks(case, edit, found, carrier)]
    guarded = _choice(source, checks, split, list(whole.values()))
    if (choice := found.choice) is None:
        edit.insert_under_comments(place, guarded)
    else:
        edit.replace(choice.statement, lambda new: _with_branch(guarded, new, len(choice.links)))
    for node in metrics:
        if node in named:
            edit.remove(named[node])
        else:
            edit.replace(node, outer[node])
    for call in terms:
        if call in own:
            edit.remove(own[call], keep="above" if own[call] is found.lines[0] else "none")
        else:
            edit.replace(call, names[call])
    edit.forget(found.deleted)
    after: dict[cst.CSTNode, str] = {line: names[call] for call, line in own.items()}
    after |= {line: outer[node] for node, line in named.items()}
    compared: list[cst.CSTNode] = [call for call in terms if call not in own]
    compared += [node for node in metrics if node not in named]
    # What the model itself returns is gathered as it always was.
    derived = (reads for name, reads in found.kept.items() if flow.partner(source, found.call) is not name)
    compared += [read for reads in derived for read in reads if not source.is_stored(read)]
    summary = "Each GPU computes the loss of its own chunk, and only sums and counts are gathered."
    if kept:
        summary = f"Each GPU computes the loss of its own chunk. `{kept[0]}` is still gathered, as other code reads it."
    elif metrics:
        summary = "Each GPU computes the loss and the predictions of its own chunk, and only those are gathered."
    return Patch(
        summary,
        edit.result(),
        case.usage.typical.step,
        lambda coverage: assumptions.doubts(case, found, carrier, terms, coverage),
        keeps_outputs=False,
        joins_chunks=True,
        witnessed=witnessed(edit, compared, after),
    )


def _code_of(source: Source, metric: Metric) -> str:
    detached = cst.parse_expression(f"{source.code(metric.read)}.detach()")
    node = replaced(metric.node, {metric.read: detached} if metric.needs_detach else {})
    return source.code(node.with_changes(lpar=[], rpar=[]) if len(source.lines(metric.node)) == 1 else node)


def _line_that_names(found: Slice, node: cst.CSTNode) -> cst.SimpleStatementLine | None:
    """Return the line `names = metric`, if it can move up to the call because no line between has those names."""
    source, line, target = found.source, found.source.statement_of(node), flow.partner(found.source, node)
    if not isinstance(line, cst.SimpleStatementLine) or len(line.body) > 1 or source.parent(node) is not line.body[0]:
        return None
    if target is None or line not in found.lines or any(any(walk(target, k)) for k in (cst.Attribute, cst.Subscript)):
        return None
    between = found.lines[: found.lines.index(line)]
    if not any(source.siblings(line)):
        return None
    # Another function could read it early.
    mentions = [other for name in walk(target, cst.Name) for other in source.mentions(name) if name.value != "_"]
    if any(source.body_of(other) is not source.body_of(line) for other in mentions):
        return None
    return None if any(source.holds(other, name) for other in between for name in mentions) else line


def _tests_of(found: Slice) -> Iterator[str]:
    """Yield the conditions on which the script takes the branch that holds the loss."""
    links = found.choice.links if found.choice else []
    for link in (link for link in links if isinstance(link, cst.If)):
        code = found.source.code(link.test)
        is_loose = isinstance(link.test, cst.BooleanOperation | cst.IfExp) and not link.test.lpar
        if link is links[-1]:
            yield f"({code})" if is_loose else code
        elif (one := _equality(found.source, link)) is None:
            yield f"not ({code})" if is_loose else f"not {code}"
        elif (taken := _equality(found.source, links[-1])) is None or taken[0] != one[0] or taken[1] == one[1]:
            yield code.replace("==", "!=", 1) if code.count("==") == 1 else f"not {code}"


def _equality(source: Source, link: cst.If | cst.Else) -> tuple[str, object] | None:
    """Return both sides of a test such as `args.loss == "focal"`."""
    match getattr(link, "test", None):
        case cst.Comparison(
            left=left, comparisons=[cst.ComparisonTarget(operator=cst.Equal(), comparator=cst.SimpleString() as text)]
        ):
            return source.code(left), text.evaluated_value
    return None


def _with_branch(guarded: cst.If, edited: cst.If, depth: int) -> cst.If:
    """Return the check in the place of the script's `if`, with what is left of the branch after the replicas' call."""
    link: Any = edited
    for _ in range(depth - 1):
        link = link.orelse
    body = guarded.body.with_changes(body=[*guarded.body.body, *link.body.body])
    return guarded.with_changes(body=body, leading_lines=edited.leading_lines)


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
    # The call goes where the script chooses its loss, and before all that reads the outputs and stays.
    anchor = found.choice.statement if found.choice else None
    readers = [*(metric.node for metric in found.metrics), *(read for reads in found.kept.values() for read in reads)]
    latest = min(at for node in (found.terms[0], *readers) if (at := found.place_of(node)) is not None)
    first = lines.index(found.choice.branch.body[0]) if found.choice else 0
    if first > latest:
        raise NoPatch(f"{source.where(lines[latest])} reads the outputs before the script chooses their loss.")
    for place in range(first, first + 1 if anchor else latest + 1):
        crossed = [store for read, changed, store in changes if min(place, read) <= changed < max(place, read)]
        if not crossed:
            break
        obstacle = crossed[0]
    else:
        raise NoPatch(f"{source.where(obstacle)} changes `{source.code(obstacle)}` between the call and its loss.")
    last_term = lines.index(source.statement_of(found.terms[-1]))
    for line in lines[:last_term]:
        if any(any(walk(line, jump)) for jump in JUMPS):
            raise NoPatch(f"{source.where(line)} can skip the loss, which the replicas would then compute for nothing.")
    if place and source.parent(anchor or lines[place]) is not source.parent(lines[0]):
        raise NoPatch(f"The loss needs `{source.code(obstacle)}`, which is made after the call's `with` block.")
    return lines[place]


def _references(source: Source, node: cst.CSTNode) -> list[cst.BaseExpression]:
    variables = set(source.variables)
    return [part for part in expressions_in(node) if root_of(part) in variables and not source.is_stored(part)]
