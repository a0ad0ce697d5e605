"""Leaves a wrapper's inputs on the host, where nothing else needs them on a GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator

import libcst as cst

from dpdoctor.fixes.base import Case, Patch
from dpdoctor.fixes.moves import is_move, unmoved, without_device
from dpdoctor.fixes.syntax import flow
from dpdoctor.fixes.syntax.editing import Edit, replaced
from dpdoctor.fixes.syntax.source import NoPatch, Source, key_of, last_name, walk
from dpdoctor.fixes.wrapping import is_always_wrapped

# As good on the host: views and casts, and what tells of a tensor without saying where it is.
_CHEAP = {
    *"view reshape permute transpose flatten squeeze unsqueeze contiguous detach".split(),
    *"float double half bfloat16 long Variable".split(),
}
_FACTS = {"size", "shape", "dim", "ndim", "numel", "dtype", "len", "keys"}
# A tensor smaller than the largest input by this factor may as well stay where it is.
_SMALL = 8

_Line = cst.SimpleStatementLine | cst.SimpleStatementSuite


def patches(case: Case) -> Iterator[Patch]:
    assert case.usage is not None
    calling, call = case.wrapper_call(case.usage.typical.site)
    source = case.files.source(case.site.file)
    patcher = _Patcher(case, source, calling, call)
    bodies = {calling.body_of(call), *map(source.body_of, source.calls_at(case.site.line))}
    for move in source.calls:
        if source.body_of(move) in bodies and patcher.is_upload(move):
            patcher.consider(move)
    if not patcher.dropped:
        raise NoPatch(
            f"The batch is put on the GPU at {case.site.file}:{case.site.line} by more than a `.to()` beside the call."
        )
    patcher.rewrite()
    summary = "The batch stays on the host, and the wrapper copies each chunk straight to its GPU."
    yield Patch(summary, patcher.edit.result(), case.usage.typical.step)


class _Patcher:
    def __init__(self, case: Case, source: Source, calling: Source, call: cst.Call) -> None:
        """`source` has the moves, and `calling` the wrapper's call."""
        assert case.usage is not None
        self._case, self._source, self._calling, self._call = case, source, calling, call
        self._largest = max(math.prod(tensor.shape.sizes) for tensor in case.usage.typical.inputs)
        self._always_wrapped = is_always_wrapped(case, calling, call)
        self.edit = Edit(source)
        self._followed: set[tuple[cst.CSTNode, bool]] = set()
        self.dropped: list[cst.Call] = []
        # Small tensors that a comprehension moved along with the batch, each with the move that they still need.
        self._late: dict[cst.CSTNode, cst.Call] = {}

    def is_upload(self, call: cst.Call) -> bool:
        if not is_move(call):
            return False
        before, after = self._case.seen(unmoved(call)), self._case.seen(call)
        if before is None or after is None or not (before.shape and after.shape):
            return False
        # `x.to(other)` casts as well as moves.
        hides_a_cast = before.shape.dtype != after.shape.dtype and not isinstance(without_device(call), cst.Call)
        return before.device is None and after.device is not None and not hides_a_cast

    def _is_small(self, node: cst.CSTNode) -> bool:
        sight = self._case.seen(node)
        return sight is not None and sight.shape is not None and math.prod(sight.shape.sizes) * _SMALL < self._largest

    def _comprehension(self, move: cst.Call) -> cst.BaseComp | None:
        parent = self._source.parent(move)
        return parent if isinstance(parent, cst.DictComp | cst.ListComp | cst.GeneratorExp) else None

    def consider(self, move: cst.Call) -> None:
        whole = self._comprehension(move)
        if whole is None and self._is_small(move):
            return
        late: list[cst.CSTNode] = []
        self._followed.clear()
        ends = list(self._ends(self._source, whole or move, late if whole else None))
        if (self._calling, self._call) not in ends:
            return
        for source, end in ends:
            if not (isinstance(end, cst.Call) and source.code(end.func) == self._calling.code(self._call.func)):
                if self._case.site.line in self._source.lines(move) or whole:
                    raise NoPatch(f"{source.where(end)} uses the batch on the GPU too.")
                return
        if not self._always_wrapped and self._source.body_of(move) is not self._calling.body_of(self._call):
            raise NoPatch(f"The model is not always wrapped, and {self._source.where(move)} cannot tell when it is.")
        self.dropped.append(move)
        self._late.update(dict.fromkeys(late, move))

    def _ends(self, source: Source, node: cst.CSTNode, late: list[cst.CSTNode] | None) -> Iterator[flow.Place]:
        """What takes the value in, past variables, views and casts. `late` is given while it is still a container."""
        if (node, late is None) in self._followed:
            return
        self._followed.add((node, late is None))
        parent, target = source.parent(node), flow.partner(source, node)
        user = source.parent(parent) if isinstance(parent, cst.Arg) else parent
        functions = list(flow.definitions(self._case.sources, user)) if isinstance(user, cst.Call) else []
        if isinstance(target, cst.Name):
            yield from self._ends_of_variable(source, target, late)
        elif isinstance(target, cst.Tuple) and late is not None:
            for name in (element.value for element in target.elements):
                if not isinstance(name, cst.Name):
                    yield source, name
                elif any(map(self._is_small, flow.readers(source, name))):
                    late.append(name)
                else:
                    yield from self._ends_of_variable(source, name, None)
        elif isinstance(parent, cst.Subscript) and not source.is_stored(parent):
            if late is not None and key_of(parent) is not None and self._is_small(parent):
                late.append(parent)
            else:
                yield from self._ends(source, parent, None)
        elif last_name(user) in _CHEAP:
            yield from self._ends(source, user if isinstance(user, cst.Call) else source.parent(user), None)
        elif (
            len(functions) == 1
            and isinstance(user, cst.Call)
            and isinstance(parent, cst.Arg)
            and user is not self._call
        ):
            other, function = functions[0]
            parameters = flow.parameters_for(function, user, parent)
            if len(parameters) != 1 or parameters[0].star or parent.star:
                yield source, user
            else:
                yield from self._ends_of_variable(other, parameters[0].name, late if other is self._source else None)
        elif last_name(user) not in _FACTS:
            yield source, user

    def _ends_of_variable(self, source: Source, name: cst.Name, late: list[cst.CSTNode] | None) -> Iterator[flow.Place]:
        for read in flow.readers(source, name):
            if not source.is_deleted(read):
                yield from self._ends(source, read, late)

    def rewrite(self) -> None:
        for node, move in self._late.items():
            moved = replaced(move, {unmoved(move): node.deep_clone()})
            if isinstance(node, cst.Name):
                late = cst.parse_statement(f"{node.value} = {self._source.code(moved)}")
                self.edit.insert_after(self._source.own_line(node), late)
            else:
                self.edit.replace(node, moved)
        for line in dict.fromkeys(map(self._line_of, self.dropped)):
            self._rewrite_line(line, [move for move in self.dropped if self._source.holds(line, move)])

    def _line_of(self, move: cst.Call) -> _Line:
        """Its statement, which may stand on the line of an `if`."""
        suite = next((o for o in self._source.around_in_body(move) if isinstance(o, cst.SimpleStatementSuite)), None)
        if suite is not None and len(suite.body) == 1 and self._always_wrapped:
            return suite
        return self._source.own_line(move)

    def _rewrite_line(self, line: _Line, moves: list[cst.Call]) -> None:
        source, edit = self._source, self.edit
        is_wrapped = (
            f"isinstance({source.code(self._call.func)}, {edit.library('torch.nn')}.DataParallel)"
            if not self._always_wrapped
            else ""
        )
        # Assignments such as `x = x.cuda()`, of which nothing is left.
        idle: list[cst.BaseExpression] = []
        for move in moves:
            value: cst.BaseExpression = self._comprehension(move) or move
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
            self._remove(line, leaves_something=bool(is_wrapped) or any(source.holds(line, n) for n in self._late))
        else:
            kept = [place for place, value in enumerate(values) if value not in idle]
            for side in (statement.value, *flow.targets_of(statement)):
                assert side is not None
                edit.replace(side, lambda whole: _only(whole, kept))

    def _what_is_left(self, move: cst.Call) -> cst.BaseExpression:
        whole, left = self._comprehension(move), without_device(move)
        if whole is None:
            return left
        loop, code = whole.for_in, self._source.code
        if not loop.ifs and loop.inner_for_in is None:
            if not isinstance(whole, cst.DictComp) and code(left) == code(loop.target):
                return loop.iter
            pair = f"{code(whole.key)}, {code(left)}" if isinstance(whole, cst.DictComp) else None
            if pair == code(loop.target) and last_name(loop.iter) == "items":
                mapping: cst.BaseExpression = loop.iter.func.value  # type: ignore[attr-defined]
                sight = self._case.seen(mapping)
                # A wrapper does not split other mappings.
                return (
                    mapping
                    if sight and sight.name == "builtins.dict"
                    else cst.parse_expression(f"dict({code(mapping)})")
                )
        return replaced(whole, {move: left})  # type: ignore[no-any-return]

    def _remove(self, line: _Line, leaves_something: bool) -> None:
        """An `if` that held nothing else goes with it."""
        source = self._source
        is_suite = isinstance(line, cst.SimpleStatementSuite)
        block = line if is_suite else source.parent(line)
        is_alone = not leaves_something and (is_suite or not any(source.siblings(line)))
        outer = source.parent(block) if is_alone and block is not source.module else None
        if isinstance(outer, cst.If) and outer.orelse is None and source.statement_of(outer) is outer:
            asks = {last_name(call) for call in walk(outer.test, cst.Call)}
            if asks <= {"is_available", "device_count"} and not any(walk(block, cst.Comment)):
                self.edit.remove(outer)
                return
        if is_suite:
            self.edit.replace(line, line.with_changes(body=[cst.Pass()]))
        else:
            self.edit.remove(line)


def _only(values: cst.Tuple, kept: list[int]) -> cst.BaseExpression:
    elements = [values.elements[place].with_changes(comma=cst.MaybeSentinel.DEFAULT) for place in kept]
    return elements[0].value if len(elements) == 1 else values.with_changes(elements=elements)
