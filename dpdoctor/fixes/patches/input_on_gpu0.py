"""Leaves a wrapper's inputs on the host, where nothing else needs them on a GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator

import libcst as cst

from dpdoctor.fixes.base import Case, Patch
from dpdoctor.fixes.moves import is_move, without_device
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


def patches(case: Case) -> Iterator[Patch]:
    assert case.usage is not None
    source, call = case.wrapper_call(case.usage.typical.site)
    patcher = _Patcher(case, source, call)
    body = source.body_of(call)
    moves = [found for found in source.calls if source.body_of(found) is body and patcher.is_upload(found)]
    for move in moves:
        patcher.consider(move)
    if not patcher.dropped:
        raise NoPatch(
            f"The batch is put on the GPU at {case.site.file}:{case.site.line} by more than a `.to()` beside the call."
        )
    patcher.rewrite()
    summary = "The batch stays on the host, and the wrapper copies each chunk straight to its GPU."
    yield Patch(summary, patcher.edit.result(), case.usage.typical.step)


class _Patcher:
    def __init__(self, case: Case, source: Source, call: cst.Call) -> None:
        assert case.usage is not None
        self._case, self._source, self._call = case, source, call
        self._largest = max(math.prod(tensor.shape.sizes) for tensor in case.usage.typical.inputs)
        self._always_wrapped = is_always_wrapped(case, case.usage)
        self.edit = Edit(source)
        self.dropped: list[cst.Call] = []
        # Small tensors that a comprehension moved along with the batch, each with the move that they still need.
        self._late: dict[cst.CSTNode, cst.Call] = {}

    def is_upload(self, call: cst.Call) -> bool:
        if not is_move(call):
            return False
        before, after = self._case.seen(call.func.value), self._case.seen(call)  # type: ignore[attr-defined]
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
        ends = list(self._ends(whole or move, late if whole else None))
        if self._call not in ends:
            return
        for end in ends:
            if not (isinstance(end, cst.Call) and self._source.code(end.func) == self._source.code(self._call.func)):
                if self._case.site.line in self._source.lines(move) or whole:
                    raise NoPatch(f"{self._source.where(end)} uses the batch on the GPU too.")
                return
        self.dropped.append(move)
        self._late.update(dict.fromkeys(late, move))

    def _ends(self, node: cst.CSTNode, late: list[cst.CSTNode] | None) -> Iterator[cst.CSTNode]:
        """What takes the value in, past variables, views and casts. `late` is given while it is still a container."""
        source = self._source
        parent, target = source.parent(node), flow.partner(source, node)
        if isinstance(target, cst.Name):
            for read in flow.readers(source, target):
                if not source.is_deleted(read):
                    yield from self._ends(read, late) if not source.holds(source.statement_of(target), read) else [read]
        elif isinstance(target, cst.Tuple) and late is not None:
            for name in (element.value for element in target.elements):
                reads = flow.readers(source, name) if isinstance(name, cst.Name) else []
                if any(map(self._is_small, reads)):
                    late.append(name)
                else:
                    yield from [end for read in reads for end in self._ends(read, None)] if reads else [name]
        elif isinstance(parent, cst.Subscript) and not source.is_stored(parent):
            if late is not None and key_of(parent) is not None and self._is_small(parent):
                late.append(parent)
            else:
                yield from self._ends(parent, None)
        else:
            user = source.parent(parent) if isinstance(parent, cst.Arg) else parent
            if last_name(user) in _CHEAP:
                yield from self._ends(user if isinstance(user, cst.Call) else source.parent(user), None)
            elif last_name(user) not in _FACTS:
                yield user

    def rewrite(self) -> None:
        for node, move in self._late.items():
            moved = replaced(move, {move.func.value: node.deep_clone()})  # type: ignore[attr-defined]
            if isinstance(node, cst.Name):
                line = cst.parse_statement(f"{node.value} = {self._source.code(moved)}")
                self.edit.insert_after(self._source.own_line(node), line)
            else:
                self.edit.replace(node, moved)
        for line in dict.fromkeys(map(self._source.own_line, self.dropped)):
            self._rewrite_line(line, [move for move in self.dropped if self._source.holds(line, move)])

    def _rewrite_line(self, line: cst.SimpleStatementLine, moves: list[cst.Call]) -> None:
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

    def _remove(self, line: cst.SimpleStatementLine, leaves_something: bool) -> None:
        """An `if` that held nothing else goes with it."""
        block = self._source.parent(line)
        outer = self._source.parent(block) if isinstance(block, cst.IndentedBlock) else None
        is_alone = not leaves_something and not any(self._source.siblings(line))
        if (
            is_alone
            and isinstance(outer, cst.If)
            and outer.orelse is None
            and self._source.statement_of(outer) is outer
        ):
            asks = {last_name(call) for call in walk(outer.test, cst.Call)}
            if asks <= {"is_available", "device_count"} and not any(walk(outer.body, cst.Comment)):
                self.edit.remove(outer)
                return
        self.edit.remove(line)


def _only(values: cst.Tuple, kept: list[int]) -> cst.BaseExpression:
    elements = [values.elements[place].with_changes(comma=cst.MaybeSentinel.DEFAULT) for place in kept]
    return elements[0].value if len(elements) == 1 else values.with_changes(elements=elements)
