"""Finds the code between a wrapper's call and the reductions that turn its outputs into single numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import libcst as cst

from dpdoctor.analysis.usage import Usage
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.source import MAY_NOT_RUN, HarmfulFix, Loop, NoPatch, Source, last_name, walk
from dpdoctor.rules.loss_on_output_device.metrics import Metric, metric_on, only_looks

# The gathered outputs no longer lie on the loss's path, so these would see no gradient.
_WATCH_GRADIENTS = {"retain_grad", "register_hook", "grad"}
_CONDITIONS = MAY_NOT_RUN | Loop | cst.If | cst.Try | cst.Match
JUMPS = (cst.Continue, cst.Break, cst.Return)


class _FeedsOthers(NoPatch):
    """A read of the outputs cannot move into the replicas."""


@dataclass(frozen=True)
class Choice:
    """An `if` that picks the loss, and the branch of it that the patch takes over."""

    statement: cst.If
    # The `if` and each `elif`, down to the branch. The last is an `else` if that is the branch.
    links: list[cst.If | cst.Else]

    @property
    def branch(self) -> cst.IndentedBlock:
        return cst.ensure_type(self.links[-1].body, cst.IndentedBlock)


@dataclass
class Slice:
    source: Source
    call: cst.Call
    # The call's statement, and those that surely run after it.
    lines: list[cst.BaseStatement]
    # Assignments that move into the replicas whole.
    moved: list[cst.SimpleStatementLine] = field(default_factory=list)
    # The reductions. Whatever stands around them stays outside.
    terms: list[cst.Call] = field(default_factory=list)
    # The call, and each read of what derives from it.
    derived: set[cst.CSTNode] = field(default_factory=set)
    deleted: list[cst.Name] = field(default_factory=list)
    choice: Choice | None = None
    # For other code: results that the replicas work out, and variables that are gathered whole, with their reads.
    metrics: list[Metric] = field(default_factory=list)
    kept: dict[cst.Name, list[cst.Name]] = field(default_factory=dict)
    # The moved lines that lead to a term.
    feeding: set[cst.CSTNode] = field(default_factory=set)

    @property
    def code(self) -> list[cst.SimpleStatementLine | cst.Call]:
        """Return all that runs in the replicas, in order."""
        return sorted([*self.moved, *self.terms], key=self.source.start)

    def place_of(self, node: cst.CSTNode) -> int | None:
        """Return the place of the line that holds the node."""
        return next((place for place, line in enumerate(self.lines) if self.source.holds(line, node)), None)

    def copy(self) -> Slice:
        parts: dict[str, Any] = {name: copy(v) for name, v in vars(self).items() if isinstance(v, list | set | dict)}
        return replace(self, **parts)

    def depends_on_outputs(self, node: cst.CSTNode) -> bool:
        return any(self.source.holds(node, found) for found in self.derived)


def slice_loss(case: Case, source: Source, call: cst.Call) -> Slice:
    line = source.own_line(call)
    lines = [line, *_following(source, line)]
    for choice in _choices(case, source, lines):
        place = lines.index(choice.statement)
        found = Slice(source, call, [*lines[:place], *choice.branch.body, *lines[place + 1 :]], choice=choice)
        with contextlib.suppress(NoPatch):
            _fill(case, found)
            if source.holds(choice.branch, found.terms[0]):
                return found
    return _fill(case, Slice(source, call, lines))


def _choices(case: Case, source: Source, lines: list[cst.BaseStatement]) -> Iterator[Choice]:
    """Yield each branch that made a loss in this run, and whose tests can be evaluated twice."""
    for statement in (line for line in lines if isinstance(line, cst.If)):
        links: list[cst.If | cst.Else] = []
        link: cst.If | cst.Else | None = statement
        while link is not None and (isinstance(link, cst.Else) or _only_reads(link.test)):
            links.append(link)
            seen = (case.seen(call) for call in walk(link.body, cst.Call) if _is_a_number(case, call))
            if isinstance(link.body, cst.IndentedBlock) and any(info and info.requires_grad for info in seen):
                yield Choice(statement, list(links))
            link = link.orelse if isinstance(link, cst.If) else None


def _only_reads(test: cst.BaseExpression) -> bool:
    calls = {last_name(call) for call in walk(test, cst.Call)}
    return calls <= {"isinstance", "len", "lower", "startswith", "endswith"} and not any(walk(test, cst.NamedExpr))


def _fill(case: Case, found: Slice) -> Slice:
    source, call = found.source, found.call
    _absorb(case, found, call)
    found.moved.sort(key=source.start)
    found.terms.sort(key=source.start)
    for term in found.terms:
        if any(source.holds(outer, term) for outer in (*found.moved, *found.terms) if outer is not term):
            raise HarmfulFix(f"At {source.where(term)} the loss mixes each sample with a figure from the whole batch.")
    if not found.terms:
        raise NoPatch(f"The outputs of {source.where(call)} reach their loss through other code.")
    lines = {source.statement_of(name) for name in found.kept}
    if len(lines) + bool(found.metrics) > 1:
        # One may be a view of another, which would no longer change with it.
        raise _feeds_others(source, next(iter(found.kept.values()))[0])
    for name, reads in found.kept.items():
        for read in reads:
            _check_kept(case, found, name, read)
    return found


def _check_kept(case: Case, found: Slice, name: cst.Name, read: cst.Name) -> None:
    """Raise unless the read gets the same from a variable that is gathered beside the loss."""
    source = found.source
    last = max(found.place_of(part) or 0 for part in found.code)
    place = found.place_of(read)
    if place is None:
        is_after = source.start(read) > source.start(found.lines[-1])
    else:
        is_after = place > last or (place == last and isinstance(source.parent(read), cst.Element))
    is_after = is_after and source.body_of(read) is source.body_of(name)
    is_harmless = is_after or (place is not None and only_looks(case, source, read))
    is_rebound = any(
        source.is_stored(other) and source.start(other) > source.start(name) and at is not None and at <= last
        for other in source.mentions(name)
        for at in [found.place_of(other)]
    )
    reached = flow.spread(case.sources, (source, read), lambda source, node: False)
    if is_rebound or not is_harmless or any(last_name(node) in _WATCH_GRADIENTS for _, node in reached):
        raise _feeds_others(source, read)


def _feeds_others(source: Source, node: cst.CSTNode) -> NoPatch:
    return _FeedsOthers(f"The gathered outputs feed other code than the loss, at {source.where(node)}.")


def _following(source: Source, statement: cst.BaseStatement) -> list[cst.BaseStatement]:
    """Return the statements that follow, into and out of `with` blocks, which always run."""
    lines = [line for later in source.siblings(statement)[1] for line in _flattened(later)]
    block = source.parent(statement)
    outer = source.parent(block) if isinstance(block, cst.IndentedBlock) else None
    return lines + _following(source, outer) if isinstance(outer, cst.With) else lines


def _flattened(statement: cst.BaseStatement) -> list[cst.BaseStatement]:
    if isinstance(statement, cst.With) and isinstance(statement.body, cst.IndentedBlock):
        return [line for inner in statement.body.body for line in _flattened(inner)]
    return [statement]


def _absorb(case: Case, found: Slice, node: cst.BaseExpression) -> bool:
    """Move the code that reads this value into the replicas. Return whether it leads to a term."""
    source = found.source
    found.derived.add(node)
    line = source.statement_of(node)
    if line not in found.lines or not isinstance(line, cst.SimpleStatementLine) or len(line.body) > 1:
        raise _feeds_others(source, node)
    enclosing = [outer for outer in source.around_in_body(node) if source.holds(line, outer)]
    term = next((outer for outer in enclosing if _is_a_number(case, outer)), None)
    if term is not None:
        info = case.seen(term)
        if info is None or not info.requires_grad:
            raise _feeds_others(source, node)
        if not isinstance(term, cst.Call) or any(
            isinstance(o, MAY_NOT_RUN) and source.holds(o, term) for o in enclosing
        ):
            raise NoPatch(f"The loss at {source.where(term)} is chosen by a condition, or made in a loop.")
        if term not in found.terms:
            found.terms.append(term)
        return True
    if line in found.moved:
        return line in found.feeding
    statement = line.body[0]
    targets = [statement.target] if isinstance(statement, cst.AugAssign) else flow.targets_of(statement)
    if isinstance(statement, cst.Return):
        raise _FeedsOthers(f"The outputs leave their function at {source.where(node)}, so other code can read them.")
    if not targets or any(any(walk(target, kind)) for target in targets for kind in (cst.Attribute, cst.Subscript)):
        raise _feeds_others(source, node)
    found.moved.append(line)
    names = [name for target in targets for name in walk(target, cst.Name)]
    others = {name: _absorb_reads(case, found, line, name) for name in names}
    if line not in found.feeding:
        reasons = (refusal for refusals in others.values() for refusal in refusals.values())
        raise next(reasons, _feeds_others(source, node))
    for name, refusals in others.items():
        if refusals:
            _gather_for(case, found, name, refusals)
        if name not in found.kept:
            found.deleted += filter(source.is_deleted, flow.readers(source, name))
    return line in found.feeding


def _absorb_reads(case: Case, found: Slice, line: cst.BaseStatement, name: cst.Name) -> dict[cst.Name, NoPatch]:
    """Absorb the reads of a moved line's variable. Return those that must stay, each with the reason."""
    source, choice = found.source, found.choice
    others: dict[cst.Name, NoPatch] = {}
    for read in (read for read in flow.readers(source, name) if not source.is_deleted(read)):
        if source.statement_of(read) in found.lines[: found.lines.index(line) + 1]:
            raise NoPatch(f"{source.where(read)} reads `{name.value}` from the step before.")
        if choice and source.holds(choice.statement, read) and not source.holds(choice.branch, read):
            if any(isinstance(link, cst.If) and source.holds(link.test, read) for link in choice.links):
                raise NoPatch(f"The outputs choose their own loss, at {source.where(read)}.")
            # The other branches run only where the script's own lines do.
            continue
        before = found.copy()
        try:
            if _absorb(case, found, read):
                found.feeding.add(line)
        except _FeedsOthers as refusal:
            vars(found).update(vars(before))
            others[read] = refusal
    return others


def _gather_for(case: Case, found: Slice, name: cst.Name, refusals: dict[cst.Name, NoPatch]) -> None:
    """Have the replicas return what these reads need: a metric for each, or else the variable itself."""
    assert case.usage is not None
    source, dim = found.source, case.usage.wrapper.dim
    info = next(filter(None, map(case.seen, flow.readers(source, name))), None)
    sizes = info.shape.sizes if info and info.shape and not info.varies else ()
    is_batch = sizes[dim : dim + 1] == (surveyed_rows(case.usage),)
    line = source.statement_of(name)
    if not (is_batch or any(flow.targets_of(part) and part.value is found.call for part in walk(line, cst.Assign))):
        raise next(iter(refusals.values()))
    metrics = [
        metric_on(case, source, found.call, read, len(sizes)) if is_batch and _is_sure_of(found, name, read) else None
        for read in refusals
    ]
    if None in metrics:
        found.kept[name] = list(refusals)
    else:
        found.metrics += filter(None, metrics)


def _is_sure_of(found: Slice, name: cst.Name, read: cst.Name) -> bool:
    """Return whether the read is sure to come later in the same step, and can get no other value than this one."""
    source, first, last = found.source, found.place_of(name), found.place_of(read)
    if first is None or last is None or last <= first or source.body_of(read) is not source.body_of(name):
        return False
    if found.choice and source.holds(found.choice.statement, read):
        return False
    # A condition may be what keeps it from failing, as one on the number of classes does for `topk(5)`.
    around = [outer for outer in source.around(read) if source.holds(found.lines[last], outer)]
    if any(isinstance(outer, _CONDITIONS) and not _only_counts_steps(outer) for outer in around):
        return False
    if any(any(walk(line, jump)) for line in found.lines[first:last] for jump in JUMPS):
        return False
    between = (found.place_of(other) for other in source.mentions(name) if source.is_stored(other))
    return not any(place is not None and first < place <= last for place in between)


def _only_counts_steps(node: cst.CSTNode) -> bool:
    match node:
        case cst.If(test=cst.Comparison(left=cst.BinaryOperation(operator=cst.Modulo()))):
            return True
    return False


def surveyed_rows(usage: Usage) -> int | None:
    """Return the rows in the surveyed call, which need not have had the largest batch."""
    first = next(call for call in usage.calls if call.site == usage.typical.site)
    return next((sum(tensor.chunks.values()) for tensor in first.inputs), None)


def _is_a_number(case: Case, node: cst.CSTNode) -> bool:
    info = case.seen(node)
    return info is not None and info.shape is not None and not info.shape.sizes
