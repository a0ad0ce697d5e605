"""Leaves a wrapper's inputs on the host, where nothing else needs them on a GPU."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.doubts import Doubts
from dpdoctor.codemod.moves import unmoved, without_device
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit, replaced
from dpdoctor.codemod.syntax.source import NoPatch, Source, last_name, root_of, walk
from dpdoctor.codemod.wrapping import plainness, wrapper_class
from dpdoctor.rules.input_on_gpu0.uploads import Uploads

_Line = cst.SimpleStatementLine | cst.SimpleStatementSuite


def patches(case: Case) -> Iterator[Patch]:
    assert case.usage is not None
    calling, call = case.wrapper_call(case.usage.typical.site)
    edit = Edit(case.files.source(case.site.file))
    uploads = Uploads(case, edit.source, calling, call)
    if not uploads.needless:
        raise NoPatch(f"At {case.site.file}:{case.site.line} more than a `.to()` puts the batch on the GPU.")
    _Rewriter(case, edit, call, uploads).rewrite()
    summary = "The batch stays on the host, and the wrapper copies each chunk straight to its GPU."
    moves = [move for move in uploads.needless if calling is edit.source]
    yield Patch(
        summary, edit.result(), case.usage.typical.step, lambda coverage: _doubts(case, calling, call, moves, coverage)
    )


def _doubts(case: Case, source: Source, call: cst.Call, moves: list[cst.Call], coverage: Coverage) -> Iterator[str]:
    """Yield the doubts about leaving the batch on the host.

    The move made a copy. Without it, a change to the host's tensor before the call would reach the model.
    """
    for move in moves:
        host, target = root_of(unmoved(move)), flow.partner(source, move)
        if host is not None and (target is None or source.code(target) != host.value):
            changes = (
                n for n in flow.changes_to(source, host) if source.start(move) < source.start(n) < source.start(call)
            )
            lines = [(source, source.statement_of(node)) for node in changes]
            yield from Doubts(case.sources, coverage).unrun(lines, "it changes the batch before the wrapper copies it")


class _Rewriter:
    def __init__(self, case: Case, edit: Edit, call: cst.Call, uploads: Uploads) -> None:
        self._case, self._edit, self._source, self._call, self._uploads = case, edit, edit.source, call, uploads

    def rewrite(self) -> None:
        for node, move in self._uploads.late.items():
            moved = replaced(move, {unmoved(move): node.deep_clone()})
            if isinstance(node, cst.Name):
                late = cst.parse_statement(f"{node.value} = {self._source.code(moved)}")
                self._edit.insert_after(self._source.own_line(node), late)
            else:
                self._edit.replace(node, moved)
        for line in dict.fromkeys(map(self._line_of, self._uploads.needless)):
            self._rewrite_line(line, [move for move in self._uploads.needless if self._source.holds(line, move)])

    def _line_of(self, move: cst.Call) -> _Line:
        """Return its statement, which may stand on the line of an `if`."""
        suite = next((o for o in self._source.around_in_body(move) if isinstance(o, cst.SimpleStatementSuite)), None)
        if suite is not None and len(suite.body) == 1 and not self._uploads.unsure:
            return suite
        return self._source.own_line(move)

    def _rewrite_line(self, line: _Line, moves: list[cst.Call]) -> None:
        source, edit = self._source, self._edit
        is_wrapped = " and ".join(map(self._check, self._uploads.unsure))
        is_wrapped = f"({is_wrapped})" if len(self._uploads.unsure) > 1 else is_wrapped
        # Assignments such as `x = x.cuda()`, of which nothing is left.
        idle: list[cst.BaseExpression] = []
        for move in moves:
            value: cst.BaseExpression = self._uploads.comprehension(move) or move
            left, target = self._what_is_left(move), flow.partner(source, value)
            if target is not None and source.code(target) == source.code(left):
                idle.append(value)
            elif is_wrapped:
                choice = f"{source.code(left)} if {is_wrapped} else {source.code(value)}"
                edit.replace(value, choice if target or isinstance(source.parent(value), cst.Arg) else f"({choice})")
            else:
                edit.replace(value, left)
        if not idle:
            return
        statement = line.body[0]
        assert isinstance(statement, cst.Assign | cst.AnnAssign)
        values = [part.value for part in statement.value.elements] if isinstance(statement.value, cst.Tuple) else idle
        if is_wrapped:
            lines = "".join(f"    {source.code(flow.partner(source, v) or v)} = {source.code(v)}\n" for v in idle)
            edit.insert_after(line, cst.parse_statement(f"if not {is_wrapped}:\n{lines}"))
        if len(idle) == len(values):
            self._remove(
                line, leaves_something=bool(is_wrapped) or any(source.holds(line, n) for n in self._uploads.late)
            )
        else:
            kept = [place for place, value in enumerate(values) if value not in idle]
            for side in (statement.value, *flow.targets_of(statement)):
                assert side is not None
                edit.replace(side, lambda whole: _only(whole, kept))

    def _check(self, model: str) -> str:
        kind = wrapper_class(self._case, self._edit, self._call)
        if self._uploads.may_have_hooks:
            return plainness(self._edit, self._uploads.needless[0], model, kind)
        return f"isinstance({model}, {kind})"

    def _what_is_left(self, move: cst.Call) -> cst.BaseExpression:
        whole, left = self._uploads.comprehension(move), without_device(move)
        if whole is None:
            return left
        loop, code = whole.for_in, self._source.code
        if not loop.ifs and loop.inner_for_in is None:
            if not isinstance(whole, cst.DictComp) and code(left) == code(loop.target):
                return loop.iter
            pair = f"{code(whole.key)}, {code(left)}" if isinstance(whole, cst.DictComp) else None
            if pair == code(loop.target) and last_name(loop.iter) == "items":
                mapping: cst.BaseExpression = loop.iter.func.value  # type: ignore[attr-defined]
                info = self._case.seen(mapping)
                # A wrapper does not split other mappings.
                return (
                    mapping if info and info.name == "builtins.dict" else cst.parse_expression(f"dict({code(mapping)})")
                )
        return replaced(whole, {move: left})  # type: ignore[no-any-return]

    def _remove(self, line: _Line, leaves_something: bool) -> None:
        """Remove the line. An `if` that held nothing else goes with it."""
        source = self._source
        is_suite = isinstance(line, cst.SimpleStatementSuite)
        block = line if is_suite else source.parent(line)
        is_alone = not leaves_something and (is_suite or not any(source.siblings(line)))
        outer = source.parent(block) if is_alone and block is not source.module else None
        if isinstance(outer, cst.If) and outer.orelse is None and source.statement_of(outer) is outer:
            asks = {last_name(call) for call in walk(outer.test, cst.Call)}
            if asks <= {"is_available", "device_count"} and not any(walk(block, cst.Comment)):
                self._edit.remove(outer)
                return
        if is_suite:
            self._edit.replace(line, line.with_changes(body=[cst.Pass()]))
        else:
            self._edit.remove(line)


def _only(values: cst.Tuple, kept: list[int]) -> cst.BaseExpression:
    elements = [values.elements[place].with_changes(comma=cst.MaybeSentinel.DEFAULT) for place in kept]
    return elements[0].value if len(elements) == 1 else values.with_changes(elements=elements)
