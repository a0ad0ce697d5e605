"""Finds the code between a wrapper's call and the reductions that turn its outputs into single numbers."""

from __future__ import annotations

from dataclasses import dataclass, field

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.source import MAY_NOT_RUN, HarmfulFix, NoPatch, Source, walk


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

    @property
    def code(self) -> list[cst.SimpleStatementLine | cst.Call]:
        """Return all that runs in the replicas, in order."""
        return sorted([*self.moved, *self.terms], key=self.source.start)

    def depends_on_outputs(self, node: cst.CSTNode) -> bool:
        return any(self.source.holds(node, found) for found in self.derived)


def slice_loss(case: Case, source: Source, call: cst.Call) -> Slice:
    line = source.own_line(call)
    found = Slice(source, call, [line, *_following(source, line)])
    _absorb(case, found, call)
    found.moved.sort(key=source.start)
    found.terms.sort(key=source.start)
    for term in found.terms:
        if any(source.holds(outer, term) for outer in (*found.moved, *found.terms) if outer is not term):
            raise HarmfulFix(f"At {source.where(term)} the loss mixes each sample with a figure from the whole batch.")
    if not found.terms:
        raise NoPatch(f"The outputs of {source.where(call)} reach their loss through other code.")
    return found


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


def _absorb(case: Case, found: Slice, node: cst.BaseExpression) -> None:
    source = found.source
    found.derived.add(node)
    line = source.statement_of(node)
    feeds_others = NoPatch(f"The gathered outputs feed other code than the loss, at {source.where(node)}.")
    if line not in found.lines or not isinstance(line, cst.SimpleStatementLine) or len(line.body) > 1:
        raise feeds_others
    enclosing = [outer for outer in source.around_in_body(node) if source.holds(line, outer)]
    term = next((outer for outer in enclosing if _is_a_number(case, outer)), None)
    if term is not None:
        info = case.seen(term)
        if info is None or not info.requires_grad:
            raise feeds_others
        if not isinstance(term, cst.Call) or any(
            isinstance(o, MAY_NOT_RUN) and source.holds(o, term) for o in enclosing
        ):
            raise NoPatch(f"The loss at {source.where(term)} is chosen by a condition, or made in a loop.")
        if term not in found.terms:
            found.terms.append(term)
        return
    if line in found.moved:
        return
    statement = line.body[0]
    targets = [statement.target] if isinstance(statement, cst.AugAssign) else flow.targets_of(statement)
    if isinstance(statement, cst.Return):
        raise NoPatch(f"The outputs leave their function at {source.where(node)}, so other code can read them.")
    if not targets or any(any(walk(target, kind)) for target in targets for kind in (cst.Attribute, cst.Subscript)):
        raise feeds_others
    found.moved.append(line)
    for name in (name for target in targets for name in walk(target, cst.Name)):
        for read in flow.readers(source, name):
            if source.is_deleted(read):
                found.deleted.append(read)
            elif source.statement_of(read) in found.lines[: found.lines.index(line) + 1]:
                raise NoPatch(f"{source.where(read)} reads `{name.value}` from the step before.")
            else:
                _absorb(case, found, read)


def _is_a_number(case: Case, node: cst.CSTNode) -> bool:
    info = case.seen(node)
    return info is not None and info.shape is not None and not info.shape.sizes
