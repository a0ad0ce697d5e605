"""Joins the ranks' losses, so that each rank has the whole batch's loss and DDP's average is its gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import libcst as cst

from dpdoctor.codemod.syntax.source import MAY_NOT_RUN, Loop, NoPatch, expressions_in, keyword, last_name, root_of, walk
from dpdoctor.record.porting import BackwardPass
from dpdoctor.strategies.ddp.porting.decisions import Decisions
from dpdoctor.strategies.ddp.porting.script import Script, outwards, reference

Joining = Literal["average", "total", "gather"]


def joinings(found: BackwardPass) -> list[Joining]:
    """Return the ways to join the ranks' losses that may be right, the likeliest first."""
    kinds = set(found.reductions)
    if found.compares_samples:
        return ["gather"]
    if kinds == {"sum"}:
        return ["total", "gather"]
    if kinds <= {"sum", "scaled-sum"}:
        return ["total", "gather", "average"]
    if kinds <= {"mean", "targets"} or (found.counts_targets and len(found.reductions) == 1):
        return ["average", "gather"]
    return ["gather", "average"]


class Loss:
    """The loss of one line that starts a backward pass."""

    def __init__(self, script: Script, found: BackwardPass) -> None:
        self._script, self._found = script, found
        self._source, self._statement = script.at(found.stack[0])
        self.where = self._source.where(self._statement)
        self._root = self._find_root()

    def _find_root(self) -> cst.BaseExpression:
        """Return the variable that holds the loss, or else the expression that the pass starts from."""
        source, statement = self._source, self._statement
        calls = [call for _, call in self._script.calls_at(self._found.stack[0])]
        direct = next((c.func for c in calls if last_name(c) == "backward" and isinstance(c.func, cst.Attribute)), None)
        root: cst.CSTNode = direct.value if isinstance(direct, cst.Attribute) else statement
        if isinstance(root, cst.Call) and last_name(root) == "scale" and root.args:
            root = root.args[0].value
        graphs = [node for node in self._references(root) if reference(source, node) in self._found.with_graph]
        if len(graphs) == 1 and not self._found.tensors.get(reference(source, graphs[0]), [0]):
            return graphs[0]
        if not isinstance(root, cst.BaseExpression):
            raise NoPatch(f"The port cannot tell which value at {self.where} is the loss.")
        return root

    def _references(self, node: cst.CSTNode) -> Iterator[cst.BaseExpression]:
        """Yield the parts of the code that were tensors."""
        source = self._source
        for part in expressions_in(node):
            is_label = isinstance(part, cst.Name) and part not in source.variables
            if not is_label and reference(source, part) in self._found.tensors and not source.is_stored(part):
                yield part

    def _assignments(self, variable: cst.CSTNode) -> list[cst.Assign | cst.AugAssign]:
        """Return the assignments to the variable between the start of the step and the backward pass."""
        source, code = self._source, reference(self._source, variable)
        step = next((s for s in source.around_in_body(self._statement) if isinstance(s, Loop)), None)
        found: list[cst.Assign | cst.AugAssign] = []
        for node in walk(step or source.body_of(self._statement), cst.BaseSmallStatement):  # type: ignore[type-abstract]
            if isinstance(node, cst.Assign | cst.AugAssign) and source.start(node) < source.start(self._statement):
                stored = (part for part in expressions_in(node) if source.is_stored(part))
                found += [node] * any(reference(source, part) == code for part in stored)
        return found

    def join(self, joining: Joining, decisions: Decisions, also_validates: bool) -> None:
        if joining == "gather":
            if also_validates:
                raise NoPatch(f"The loss of {self.where} needs the whole batch, in a loop that also validates.")
            self._gather(decisions)
        elif joining == "average" and (terms := self._counted_terms()):
            for term in terms:
                count = f"{self._source.code(term.func)}, {self._source.code(term.args[1].value)}"
                self._script.pass_through(self._source, term, "average", f"{self._script.helper('counted')}({count})")
        else:
            self._reduce(
                joining, [] if joining == "total" else self._count(), late=also_validates and joining == "total"
            )
        if self._found.unwrapped:
            call = f"{self._script.helper('average_gradients')}({', '.join(self._found.unwrapped)})"
            for statement in self._backward_statements():
                self._script.insert(self._source, statement, call, after=True)
        elif self._found.unwrapped is None:
            raise NoPatch(f"{self.where} trains parameters that are in no wrapper, and has no name for them.")

    def _counted_terms(self) -> list[cst.Call]:
        """Return the calls of a loss that is made of several cross entropies, each a mean over its own targets."""
        found, source = self._found, self._source
        if found.in_replicas or not found.counts_targets or len(found.reductions) < 2:
            return []
        values: list[cst.CSTNode] = [self._root]
        terms: list[cst.Call] = []
        for value in values:
            terms += (c for c in walk(value, cst.Call) if reference(source, c.func) in found.classification_losses)
            for part in self._references(value):
                if not found.tensors[reference(source, part)]:
                    values += [a.value for a in self._assignments(part) if a.value not in values]
        # Every rank must get to each term.
        for call in terms:
            around = [outer for outer in source.around_in_body(call) if not source.holds(outer, self._statement)]
            is_conditional = any(isinstance(outer, cst.If | cst.Try | Loop | MAY_NOT_RUN) for outer in around)
            is_plain = len(call.args) == 2 and not call.args[1].star and any(self._references(call.args[1].value))
            if is_conditional or not is_plain:
                return []
        return terms if len(terms) == len(found.reductions) else []

    def _backward_statements(self) -> set[cst.BaseStatement]:
        """Return the statements that start a pass from this loss, on any branch."""
        source = self._source
        calls = (call for call in walk(source.body_of(self._statement), cst.Call) if last_name(call) == "backward")
        return {self._statement, *(source.statement_of(c) for c in calls if source.code(self._root) in source.code(c))}

    def _reduce(self, helper: str, count: list[str], late: bool) -> None:
        script, source, root = self._script, self._source, self._root
        if root_of(root) is None:
            script.pass_through(source, root, helper, *count)
            return
        code = f"{source.code(root)} = {script.helper(helper)}({', '.join([source.code(root), *count])})"
        assignments = [] if late else self._assignments(root)
        for statement in outwards(source, self._statement) if assignments else ():
            for earlier in reversed(source.siblings(statement)[0]):
                if holds := [found for found in assignments if source.holds(earlier, found)]:
                    if script.once("loss", holds[-1]):
                        script.insert(source, earlier, code, after=True)
                    return
        for statement in self._backward_statements():
            if script.once("loss", statement):
                script.insert(source, statement, code)

    def _count(self) -> list[str]:
        """Return the code for how many values this rank's loss is the mean of. With none, all ranks weigh the same."""
        found, source = self._found, self._source
        if found.in_replicas:
            return []
        values = [assignment.value for assignment in self._assignments(self._root)] or [self._root]
        calls = [call for value in values for call in walk(value, cst.Call) if len(call.args) > 1]
        criteria = [call for call in calls if reference(source, call.func) in found.classification_losses]
        if found.counts_targets or (criteria and self._script.sources_with(r"ignore_index|\bweight *=|-100\b")):
            functions = [call for call in calls if last_name(call) in ("cross_entropy", "nll_loss")]
            if len(criteria) == len(found.reductions) == 1 and not functions and self._is_repeatable(criteria[0]):
                parts = (source.code(criteria[0].func), source.code(criteria[0].args[1].value))
                return [f"{self._script.helper('counted')}({', '.join(parts)})"]
            ignored = keyword(functions[0], "ignore_index") if len(functions) == len(found.reductions) == 1 else None
            if ignored and not keyword(functions[0], "weight", 2) and self._is_repeatable(functions[0]):
                return [f"({source.code(functions[0].args[1].value)} != {source.code(ignored.value)}).sum()"]
            if found.counts_targets:
                raise NoPatch(f"The port cannot count the targets that the loss of {self.where} is the mean of.")
        if rows := next(self._batch_tensors(), None):
            return [f"len({rows})"]
        self._script.weighs_ranks_alike = True
        return []

    def _is_repeatable(self, call: cst.Call) -> bool:
        """Return whether the call's target can be evaluated again after the loss, on any branch."""
        source, target = self._source, call.args[1].value
        tensors = [reference(source, part) for part in self._references(target)]
        is_conditional = len([a for a in self._assignments(self._root) if not source.holds(a, call)
                              and source.code(self._root) not in source.code(a.value)]) > 0  # fmt: skip
        return bool(tensors) and call.args[1].keyword is None and not is_conditional

    def _has_rows(self, name: str) -> bool:
        sizes = self._found.tensors[name]
        return bool(sizes) and sizes[0] > 0 and self._found.samples > 0 and sizes[0] % self._found.samples == 0

    def _batch_tensors(self) -> Iterator[str]:
        """Yield the tensors with a row for each sample, of those that every path to the loss has bound."""
        source = self._source
        always: list[cst.CSTNode] = []
        for statement in reversed(list(outwards(source, self._statement))):
            earlier = source.siblings(statement)[0]
            always = [statement.target] if isinstance(statement, cst.For) else always + [
                line for line in earlier if isinstance(line, cst.SimpleStatementLine)
            ]  # fmt: skip
        if isinstance(function := source.body_of(self._statement), cst.FunctionDef):
            always.append(function.params)
        bound = [name.value for part in always for name in walk(part, cst.Name) if source.is_stored(name)]
        deleted = {name.value for name in source.variables if source.is_deleted(name)}
        exact = [name for name, sizes in self._found.tensors.items() if sizes[:1] == [self._found.samples]]
        for root in (name for name in bound if name not in deleted):
            yield from (name for name in exact if name == root or name.startswith((f"{root}[", f"{root}.")))

    def _gather(self, decisions: Decisions) -> None:
        """Give the loss the rows of all ranks, at the last point where the samples are still apart."""
        script, source, found = self._script, self._source, self._found
        model_lines = {
            statement for use in script.facts.wrappers for stack in use.calls for _, statement in script.along(stack)
        }
        pending: list[cst.CSTNode] = [self._root]
        gathered: list[cst.BaseExpression] = []
        for code in pending:
            for part in self._references(code):
                name = reference(source, part)
                if self._has_rows(name) or (found.in_replicas and len(found.tensors[name]) == 1):
                    gathered.append(part)
                else:
                    pending += [a.value for a in self._assignments(part) if a.value not in pending]
        refusal = f"The loss of {self.where} " + (
            "compares the samples of the batch with each other" if found.compares_samples else "is no plain mean or sum"
        )
        if not any(reference(source, part) in found.with_graph for part in gathered) or any(
            source.statement_of(code) in model_lines for code in pending
        ):
            raise NoPatch(
                f"{refusal}, and the port finds no line that has the model's outputs to gather. Keep them in a "
                "variable between the model's call and the loss's, and try again."
            )
        if any(use.shapes_vary for use in script.facts.wrappers):
            raise NoPatch(f"{refusal}, and the ranks' outputs cannot be gathered, since their shapes vary.")
        for part in gathered:
            parent = source.parent(part)
            if not (isinstance(parent, cst.Attribute) and parent.attr.value in ("device", "dtype")):
                script.pass_through(source, part, "gather")
                decisions.keep_together(source, part)
        script.notes.append(f"{refusal}, so every rank gathers its inputs and computes it whole.")
