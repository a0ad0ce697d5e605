"""Gradient accumulation: each batch goes through the model in several parts, and the optimizer steps once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import libcst as cst

from dpdoctor.analysis.timeline import Change
from dpdoctor.changes import estimates
from dpdoctor.changes.base import SourceChange
from dpdoctor.changes.batch_parts import BatchParts, batch_parts, rows_of_the_run
from dpdoctor.changes.framework_accumulation import accumulate_in_framework, training_loader
from dpdoctor.changes.micro_batches import define_micro_batches, earlier_count, over_all_ranks
from dpdoctor.changes.segments import (
    Backward,
    Segment,
    clearings,
    condition_for,
    segments_of,
    the_backward,
    variables_in,
)
from dpdoctor.changes.statements import calls_any
from dpdoctor.changes.training import forward_routes, has_batch_norm, is_model, loop_owner, strategy_of, training_calls
from dpdoctor.changes.weighting import Weighting, weighting_of
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit, replaced
from dpdoctor.codemod.syntax.source import NoPatch, Source, root_of, walk
from dpdoctor.record.trace import Call

_LONGEST_LINE = 80


@dataclass(frozen=True)
class Accumulation(SourceChange):
    count: int
    is_exact = True

    @property
    def name(self) -> str:
        return f"accumulate-{self.count}"

    def patch(self, case: Case) -> Patch:
        if owner := loop_owner(case):
            changes = accumulate_in_framework(case, owner, self.count)
            least = training_loader(case).batch_size
        else:
            backward = the_backward(case)
            earlier = earlier_count(backward.source, backward.call)
            changes = self._in_own_loop(case, backward, earlier)
            least = 2 * _least_rows(case) * (earlier.evaluated_value if earlier else 1)
        return Patch(
            f"Each batch runs as {self.count} micro-batches, whose gradients add up to the batch's.",
            changes,
            keeps_outputs=False,
            splits_batches_from=least,
            changes_statistics=True,
        )

    def _in_own_loop(self, case: Case, backward: Backward, earlier: cst.Integer | None) -> dict[str, bytes]:
        rows = rows_of_the_run(case) // (_replicas(case) if case.ported_to else 1)
        if rows < self.count * _least_rows(case):
            raise NoPatch(f"A batch of {rows} is too small for {self.count} micro-batches.")
        edit = Edit(backward.source)
        if earlier:
            edit.replace(earlier, str(earlier.evaluated_value * self.count))
            return edit.result()
        segments = segments_of(case, backward)
        names: dict[str, str] = {}
        _move_clearings(edit, backward, segments)
        stays = _retire_backward(edit, backward, segments)
        for segment in segments:
            parts = batch_parts(case, backward, segment, stays)
            _Writer(case, edit, backward, segment, parts, self.count, names).write()
        return edit.result()

    def effect(self, case: Case) -> str | None:
        effects = []
        if has_batch_norm(case):
            effects.append(f"BatchNorm takes its statistics from 1/{self.count} as many samples.")
        if loop_owner(case):
            effects.append("The framework weighs all micro-batches alike, also the short ones that end an epoch.")
        if loop_owner(case) == "lightning":
            effects.append("training_step runs and logs for each micro-batch, and its batch index counts those.")
        return " ".join(effects) or None

    def estimate(self, case: Case) -> Change:
        return estimates.accumulated(case.run, self.count)


def _least_rows(case: Case) -> int:
    """Return the rows that a micro-batch needs: one for each replica, or two with BatchNorm."""
    return (_replicas(case) if strategy_of(case) == "dp" else 1) * (2 if has_batch_norm(case) else 1)


def _replicas(case: Case) -> int:
    return max((len(call.devices) or 1 for call in training_calls(case.run) if isinstance(call, Call)), default=1)


class _Writer:
    """Replaces one segment by a loop over micro-batches."""

    def __init__(
        self,
        case: Case,
        edit: Edit,
        backward: Backward,
        segment: Segment,
        parts: BatchParts,
        count: int,
        names: dict[str, str],
    ) -> None:
        self._case, self._edit, self._backward, self._segment, self._count = case, edit, backward, segment, count
        self._names = names
        self._parts = parts
        self._weighting: Weighting = weighting_of(case, edit, backward, segment, self._parts, count)

    def _name(self, wanted: str) -> str:
        """Return a new name. The loops of other branches use the same."""
        if wanted not in self._names:
            self._names[wanted] = self._edit.name(wanted)
        return self._names[wanted]

    def write(self) -> None:
        edit, segment = self._edit, self._segment
        first = (segment.statements or [self._backward.statement])[0]
        repeated = [s.with_changes(leading_lines=[]) if s is first else s for s in segment.repeated]
        loop = cst.parse_statement(f"{self._header(first)}\n    pass")
        body = [*self._split(), *repeated, self._backward_line(first), *self._kept()]
        before = self._before()
        edit.insert_under_comments(first, before[0])
        deferred = [s for s in segment.deferred if not calls_any(s, "zero_grad")]
        edit.insert_after(
            first, *before[1:], loop.with_changes(body=cst.IndentedBlock(body)), *self._joined(), *deferred
        )
        for statement in segment.statements or [first]:
            edit.remove(statement, "nothing" if statement is not first else "above")

    def _before(self) -> list[cst.BaseStatement]:
        parts = self._parts
        lines = _assigned({self._name(f"whole_{name}"): name for name in parts.inputs})
        lines += _assigned({self._name(f"{name}_parts"): "[]" for name in (*parts.scalars, *parts.by_row)})
        if self._weighting.count:
            lines += _assigned({self._name("counted"): self._counted()})
        return lines

    def _header(self, user: cst.CSTNode) -> str:
        model = self._synced_model()
        helper = define_micro_batches(self._case, self._edit, user, _least_rows(self._case), model is not None)
        share = self._name("share") if self._weighting.kind == "mean" else self._unused()
        arguments = ", ".join([self._parts.count_of_rows(), str(self._count), *filter(None, [model])])
        return f"for {self._name('rows')}, {share} in {helper}({arguments}):"

    def _unused(self) -> str:
        """Return `_`, unless the script reads that name, as gettext's users do."""
        source = self._edit.source
        is_read = any(name.value == "_" and not source.is_stored(name) for name in source.variables)
        return self._name("unused") if is_read else "_"

    def _synced_model(self) -> str | None:
        """Return the code of the DDP wrapper. FSDP reduces for each micro-batch, or it would keep whole gradients."""
        case, source = self._case, self._edit.source
        if strategy_of(case) != "ddp":
            return None
        inside = [line for route in forward_routes(case) for other, line in route[:1] if other is source]
        for line in (*self._segment.forwards, *inside):
            for call in walk(line, cst.Call):
                root = root_of(call.func)
                is_known = root is not None and (line in self._segment.forwards or root.value == "self")
                if is_known and is_model(case, call.func):
                    return source.code(call.func)
        return None

    def _split(self) -> list[cst.BaseStatement]:
        parts, rows = self._parts, self._name("rows")
        lines = _assigned({name: parts.part_of(name, self._name(f"whole_{name}"), rows) for name in parts.inputs})
        if self._weighting.count:
            lines += _assigned({self._name("share"): f"{self._counted()} / {self._name('counted')}"})
        return lines

    def _counted(self) -> str:
        code = self._weighting.count
        return over_all_ranks(self._edit, self._segment.forwards[0], code) if self._case.ported_to else code

    def _weighted(self, code: str) -> str:
        return code if self._weighting.kind == "sum" else f"{code} * {self._name('share')}"

    def _backward_line(self, anchor: cst.CSTNode) -> cst.BaseStatement:
        backward, source = self._backward, self._edit.source
        line = backward.statement
        if self._weighting.kind != "sum":
            loss = backward.loss
            code = source.code(loss)
            is_bare = isinstance(loss, cst.BinaryOperation | cst.IfExp) and not loss.lpar
            code = self._weighted(f"({code})" if is_bare else code)
            line = replaced(
                line, {loss: cst.parse_expression(code if isinstance(source.parent(loss), cst.Arg) else f"({code})")}
            )
        return _guarded(line, condition_for(source, backward.statement, anchor))

    def _kept(self) -> list[cst.BaseStatement]:
        parts, lines = self._parts, []
        for name in parts.scalars:
            code = self._weighted(f"{name}.detach()")
            if self._weighting.count:
                # The mean over no targets is NaN. Its gradient is zero.
                code = f"({code}).where({self._name('share')} > 0, 0)"
            lines.append(f"{self._name(f'{name}_parts')}.append({code})")
        lines += [f"{self._name(f'{name}_parts')}.append({name}.detach())" for name in parts.by_row]
        return list(map(cst.parse_statement, lines))

    def _joined(self) -> list[cst.BaseStatement]:
        parts = self._parts
        joined = {name: f"sum({self._name(f'{name}_parts')})" for name in parts.scalars}
        joined |= {name: f"{self._edit.library('torch')}.cat({self._name(f'{name}_parts')})" for name in parts.by_row}
        return [*_assigned({name: self._name(f"whole_{name}") for name in parts.restored}), *_assigned(joined)]


def _assigned(values: dict[str, str]) -> list[cst.BaseStatement]:
    """Return one line that assigns all the values, or a line for each if that would be long."""
    line = f"{', '.join(values)} = {', '.join(values.values())}"
    lines = [line] if values and len(line) <= _LONGEST_LINE else [f"{name} = {code}" for name, code in values.items()]
    return list(map(cst.parse_statement, lines))


def _guarded(line: cst.BaseStatement, condition: str | None) -> cst.BaseStatement:
    line = line.with_changes(leading_lines=[])
    return cst.If(cst.parse_expression(condition), cst.IndentedBlock([line])) if condition else line


def _move_clearings(edit: Edit, backward: Backward, segments: list[Segment]) -> None:
    source = backward.source
    for line in dict.fromkeys(line for segment in segments for line in clearings(backward, segment)):
        first = segments[0].statements[0]
        outer = [first, *(found for found in source.around_in_body(first) if isinstance(found, cst.BaseStatement))]
        anchor = source.statement_of([found for found in outer if not source.holds(found, line)][-1])
        edit.insert_before(anchor, _guarded(line, condition_for(source, line, anchor)))
        if not any(line in segment.statements for segment in segments):
            edit.remove(line, "above")


def _retire_backward(edit: Edit, backward: Backward, segments: list[Segment]) -> bool:
    """Remove the script's own call. Return True if it stays, for branches that did not run and are not patched."""
    source, line = backward.source, backward.statement
    if not segments[0].statements:
        return False
    patched = [statement for segment in segments for statement in segment.statements]
    names = [name for name in variables_in(source, backward.loss) if _is_bound_in(source, name, patched)]
    stores = [(name, other) for name in names for other in source.mentions(name) if source.is_stored(other)]
    others = [
        store
        for name, store in stores
        if source.body_of(store) is source.body_of(name)
        and source.start(store) < source.start(name)
        and flow.meets(source, store, name)
        and not any(source.holds(statement, store) for statement in patched)
    ]
    if others and not isinstance(backward.loss, cst.Name):
        raise NoPatch(
            f"The loss at {source.where(line)} can also come from {source.where(others[0])}, which did not run."
        )
    if others:
        guarded = _guarded(line, f"{source.code(backward.loss)}.requires_grad")
        edit.replace(line, guarded.with_changes(leading_lines=line.leading_lines))
    else:
        edit.remove(line, "above")
    return bool(others)


def _is_bound_in(source: Source, name: cst.Name, statements: Iterable[cst.CSTNode]) -> bool:
    bound = (other for statement in statements for other in variables_in(source, statement) if source.is_stored(other))
    return any(other.value == name.value for other in bound)
