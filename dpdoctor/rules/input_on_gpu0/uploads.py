"""Finds the moves to a GPU whose results go nowhere but into a wrapper."""

from __future__ import annotations

import math
from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.doubts import hooks_in
from dpdoctor.codemod.moves import is_move, unmoved, without_device
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.source import (
    HarmfulFix,
    NoPatch,
    Source,
    called,
    expressions_in,
    key_of,
    keyword,
    last_name,
    root_of,
    walk,
)
from dpdoctor.codemod.wrapping import is_always_wrapped

# As good on the host: views and casts, and what tells of a tensor without saying where it is.
_CHEAP = {
    *"view reshape permute transpose flatten squeeze unsqueeze contiguous detach".split(),
    *"float double half bfloat16 long Variable".split(),
}
_FACTS = {"size", "shape", "dim", "ndim", "numel", "dtype", "len", "keys", "is_tensor"}
# A tensor smaller than the largest input by this factor may as well stay where it is.
_SMALL = 8


class Uploads:
    def __init__(self, case: Case, source: Source, calling: Source, call: cst.Call) -> None:
        """`source` has the finding's line, and `calling` the wrapper's call."""
        assert case.usage is not None
        self._case, self._source, self._calling, self._call = case, source, calling, call
        self._largest = max(math.prod(tensor.shape.sizes) for tensor in case.usage.typical.inputs)
        self._followed: set[tuple[cst.CSTNode, bool]] = set()
        # A hook on the wrapper would be given the batch on the host.
        self.may_have_hooks = any(any(hooks_in(other)) for other in case.sources)
        # The wrappers that take the batch and may be something else later, which the patch must check as it runs.
        self.unsure: list[str] = []
        self.needless: list[cst.Call] = []
        # Small tensors that a comprehension moved along with the batch, each with the move that they still need.
        self.late: dict[cst.CSTNode, cst.Call] = {}
        bodies = {calling.body_of(call), *map(source.body_of, source.calls_at(case.site.line))}
        for move in source.calls:
            if source.body_of(move) in bodies and self._is_upload(move):
                self._consider(move)

    def _is_upload(self, call: cst.Call) -> bool:
        if not is_move(call):
            return False
        before, after = self._case.seen(unmoved(call)), self._case.seen(call)
        if before is None or after is None or not (before.shape and after.shape):
            return False
        # `x.to(other)` casts as well as moves.
        hides_a_cast = before.shape.dtype != after.shape.dtype and not isinstance(without_device(call), cst.Call)
        target = keyword(call, "device", 0)
        hides_a_cast |= (
            target is not None and (info := self._case.seen(target.value)) is not None and info.kind == "tensor"
        )
        return before.device is None and after.device is not None and not hides_a_cast

    def _is_small(self, node: cst.CSTNode) -> bool:
        info = self._case.seen(node)
        return info is not None and info.shape is not None and math.prod(info.shape.sizes) * _SMALL < self._largest

    def comprehension(self, move: cst.Call) -> cst.BaseComp | None:
        parent = self._source.parent(move)
        return parent if isinstance(parent, cst.DictComp | cst.ListComp | cst.GeneratorExp) else None

    def _consider(self, move: cst.Call) -> None:
        whole = self.comprehension(move)
        if whole is None and self._is_small(move):
            return
        late: list[cst.CSTNode] = []
        self._followed.clear()
        ends = list(self._ends(self._source, whole or move, late if whole else None))
        if (self._calling, self._call) not in ends:
            return
        unsure = []
        for source, end in ends:
            if not isinstance(end, cst.Call) or not self._calls_a_wrapper(source, end):
                if self._case.site.line in self._source.lines(move) or whole:
                    raise HarmfulFix(f"{source.where(end)} uses the batch on the GPU too.")
                return
            # One that an earlier patch builds for a single call needs no check.
            is_new = last_name(end.func).startswith("wrap_like")
            if not is_new and (self.may_have_hooks or not is_always_wrapped(self._case, source, end)):
                if not self._can_check(move, source, end):
                    raise NoPatch(
                        f"The model may not always be a plain wrapper, and {self._source.where(move)} cannot tell."
                    )
                unsure.append(source.code(called(end)))
        self.unsure = list(dict.fromkeys([*self.unsure, *unsure]))
        self.needless.append(move)
        self.late.update(dict.fromkeys(late, move))

    def _calls_a_wrapper(self, source: Source, call: cst.Call) -> bool:
        """Return whether its function was a wrapper in this run, here or where the same function mentions it again."""
        alike = (node for node in expressions_in(source.body_of(call)) if node.deep_equals(called(call)))
        was_one = any((info := self._case.seen(node)) and info.kind == "wrapper" for node in alike)
        return was_one or is_always_wrapped(self._case, source, call)

    def _can_check(self, move: cst.Call, source: Source, call: cst.Call) -> bool:
        """Return whether the call's function has the same value at the move as at the call."""
        if source is not self._source or source.body_of(move) is not source.body_of(call):
            return False
        first, last = source.start(move), source.start(call)
        named = [node for node in expressions_in(called(call)) if root_of(node) in source.variables]
        changes = [*(store for node in named for store in flow.stores_to(source, node)), *hooks_in(source)]
        is_on_the_way = source.holds(source.statement_of(call), move) or first < last
        return is_on_the_way and not any(first < source.start(change) < last for change in changes)

    def _ends(self, source: Source, node: cst.CSTNode, late: list[cst.CSTNode] | None) -> Iterator[flow.Place]:
        """Find what takes the value in, past variables, views and casts.

        `late` is given while it is still a container.
        """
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
            elif self._may_index_from_a_gpu(parent):
                yield source, parent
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

    def _may_index_from_a_gpu(self, node: cst.Subscript) -> bool:
        """Return whether the index may be on a GPU.

        A tensor on the host takes no index from a GPU, and an index that did not run may be one.
        """
        for index in (part.slice.value for part in node.slice if isinstance(part.slice, cst.Index)):
            info = self._case.seen(index)
            is_written_out = all(name.value == "None" for name in walk(index, cst.Name))
            if not is_written_out and (info is None or info.device is not None):
                return True
        return False

    def _ends_of_variable(self, source: Source, name: cst.Name, late: list[cst.CSTNode] | None) -> Iterator[flow.Place]:
        for read in flow.readers(source, name):
            if not source.is_deleted(read):
                yield from self._ends(source, read, late)
