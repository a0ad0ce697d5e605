"""Decides how each value that the moved code reads gets into the replicas."""

from __future__ import annotations

import re
from typing import Any

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.moves import unmoved
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit, Replacement, replaced, unused_name
from dpdoctor.codemod.syntax.source import (
    MAY_NOT_RUN,
    Body,
    Loop,
    NoPatch,
    expressions_in,
    key_of,
    last_name,
    root_of,
    walk,
)
from dpdoctor.codemod.wrapping import Member
from dpdoctor.record.proof import ValueInfo
from dpdoctor.rules.loss_on_output_device.slicing import Slice, surveyed_rows

# One value for each class, even where there are as many classes as samples.
_PER_CLASS = ("weight", "pos_weight")
_STATISTICS = set(
    "sum mean max min amax amin std var norm median quantile prod any all count_nonzero bincount histc unique".split()
) | {"item"}
_CONVERSIONS = {"cuda", "to", "float", "double", "half", "long", "bool"}
_OF_A_MODULE = {"self", "model", "training", "forward", "train", "eval", "type", "float", "half", "to", "apply"}


class Carrier:
    """Batches become arguments, which the wrapper splits. Modules and other tensors become members, which it copies."""

    def __init__(self, case: Case, edit: Edit, found: Slice) -> None:
        assert case.usage is not None
        self._case, self._edit, self._source, self._slice = case, edit, found.source, found
        self._usage = case.usage
        # By name: the code that the caller passes, and the expression that it stands for.
        self.arguments: dict[str, tuple[str, cst.BaseExpression]] = {}
        self.members: list[Member] = []
        # The first argument that is a tensor with a row for each sample.
        self.batch: str | None = None
        # What the loss reads from outside, but for the model's arguments: by its place, with what it was.
        self.values: dict[cst.BaseExpression, ValueInfo] = {}
        self._changes: dict[cst.CSTNode, Replacement] = {}
        self._names: dict[object, str] = {}
        parts = [*found.code, *(metric.node for metric in found.metrics)]
        variables = {name for part in parts for name in walk(part, cst.Name)}.intersection(found.source.variables)
        self._variables = variables
        self._bound = {name.value for name in variables if found.source.is_stored(name)}
        self._taken = {"self", "torch", "len", *self._bound, *(n.value for n in variables if self._stays(n))}
        self._rows = surveyed_rows(self._usage)
        for part in found.code:
            self._carry(part)

    def inside(self, node: cst.CSTNode) -> Any:
        """Return the code as the helper module runs it."""
        return replaced(node, self._changes)

    def is_inside(self, node: cst.CSTNode) -> bool:
        """Return whether this part of the moved code runs in the replicas, and is not worked out by the caller."""
        return not any(outer in self._changes for outer in (node, *self._source.around(node)))

    def local(self, *wanted: str) -> str:
        """Reserve the first of these names that is free in the helper's `forward`."""
        self._taken.add(name := unused_name(next((n for n in wanted if n not in self._taken), wanted[0]), self._taken))
        return name

    def _stays(self, name: cst.Name) -> bool:
        info = self._case.seen(name)
        return self._source.is_global(name) and (info is None or info.kind not in ("tensor", "module", "wrapper"))

    def _carry(self, node: cst.CSTNode) -> None:
        if node is self._slice.call:
            self._carry_call(self._slice.call)
        elif isinstance(node, cst.Lambda | cst.NamedExpr | cst.Yield | cst.Await):
            raise NoPatch(f"The code at {self._source.where(node)} cannot move into another function.")
        elif isinstance(node, cst.Arg) and (info := self._per_class(node)):
            self._add_member(node.value, last_name(node.keyword or node), info)
        elif isinstance(node, cst.Arg) and self._counts_all_rows(node):
            self._changes[node.value] = cst.parse_expression("-1")
        elif isinstance(node, cst.BaseExpression) and self._is_free(node) and self._carry_value(node):
            self._note_value(node)
        else:
            for child in node.children:
                self._carry(child)

    def _note_value(self, node: cst.BaseExpression) -> None:
        source, info = self._source, self._case.seen(node)
        assert info is not None
        self.values[node] = info
        around = [outer for outer in source.around_in_body(node) if source.holds(source.statement_of(node), outer)]
        if not self.is_inside(node) and root_of(node) is None and any(isinstance(o, MAY_NOT_RUN) for o in around):
            raise NoPatch(f"`{source.code(node)}` at {source.where(node)} is worked out only on a condition.")

    def _per_class(self, arg: cst.Arg) -> ValueInfo | None:
        """Return the value if the argument is class weights, also where this run had none."""
        info = self._case.seen(arg.value)
        if info is None or last_name(arg.keyword or arg) not in _PER_CLASS or not self._is_free(arg.value):
            return None
        if last_name(arg.keyword or arg) == "weight" and "binary" in last_name(self._source.parent(arg)):
            return None
        is_per_sample = info.shape is not None and len(info.shape.sizes) > 1 and self.is_batch(info)
        is_named = root_of(arg.value) is not None and last_name(arg.value) != "None"
        return info if (info.kind == "tensor" or is_named) and not is_per_sample else None

    def _is_free(self, node: cst.CSTNode) -> bool:
        """Return whether it reads nothing that the moved code makes."""
        names = (name for name in walk(node, cst.Name) if name in self._variables)
        own = any(self._source.is_stored(name) or self._is_comprehension_variable(name) for name in names)
        return not own and not self._slice.depends_on_outputs(node)

    def _is_comprehension_variable(self, name: cst.Name) -> bool:
        return isinstance(getattr(self._source.owner(name), "node", None), cst.BaseComp)

    def _carry_call(self, call: cst.Call) -> None:
        self._changes[call.func] = cst.parse_expression("self.model")
        for place, arg in enumerate(call.args):
            if any(walk(arg.value, cst.Name)) and last_name(arg.value) not in ("True", "False", "None"):
                info, code = self._case.seen(arg.value), self._source.code(arg.value)
                if arg.star and not (info and info.name in ("builtins.dict", "builtins.list", "builtins.tuple")):
                    # A wrapper splits only these.
                    code = f"{'dict' if arg.star == '**' else 'list'}({code})"
                self._add_argument(
                    arg.value, last_name(arg.keyword or arg) or ("inputs" if not place else "extra"), code
                )

    def _carry_value(self, node: cst.BaseExpression) -> bool:
        """Pass a value to the replicas. False if its parts must be looked at."""
        info, source = self._case.seen(node), self._source
        root = root_of(node)
        if info is None:
            if (
                isinstance(node, cst.Name)
                and node in self._variables
                and any(map(source.is_stored, source.mentions(node)))
            ):
                raise NoPatch(f"Part of the loss at {source.where(node)} did not run, so it cannot be checked.")
            return False
        if self.is_batch(info):
            self._add_argument(node, "targets", source.code(node))
            return True
        if self._is_flattened_batch(node, info):
            self._add_flattened_batch(node)
            return True
        if self._sums_up_the_batch(node, info):
            if info.kind == "tensor":
                self._add_member(node, "statistic", info)
            else:
                self._add_argument(node, "statistic", source.code(node))
            return True
        plain = unmoved(node)
        if info.reduction is not None and root_of(plain) is None:
            # The check evaluates it too, so it may only look a criterion up or build one.
            if any(not self._source.imported_name(call.func).startswith("torch.") for call in walk(plain, cst.Call)):
                raise NoPatch(f"The criterion at {self._source.where(node)} has no name.")
            self._add_member(node, "criterion", info)
            return True
        if root_of(plain) is None or any(self._is_data(part) for part in expressions_in(plain) if part is not plain):
            return False
        if info.kind in ("tensor", "module", "wrapper"):
            self._add_member(node, "constant", info)
        elif root is None:
            return False
        elif self._stays(root):
            pass
        elif info.kind == "plain":
            self._add_argument(node, "option", source.code(node))
        else:
            self._add_member(node, "function", info)
        return True

    def _sums_up_the_batch(self, node: cst.BaseExpression, info: ValueInfo) -> bool:
        """Return whether it sums up the batch, as `mask.mean()` does, and so must be taken outside."""
        if not isinstance(node, cst.Call) or info.kind not in ("tensor", "plain"):
            return False
        function = self._case.seen(node.func)
        reduces = last_name(node) in _STATISTICS or (function is not None and function.code_at is not None)
        sizes = info.shape.sizes if info.shape else ()
        return reduces and any(map(self._is_data, expressions_in(node))) and not (sizes and self._has_whole_rows(info))

    def _is_data(self, node: cst.CSTNode) -> bool:
        info = self._case.seen(node)
        return info is not None and info.kind == "tensor"

    def is_batch(self, info: ValueInfo) -> bool:
        dim = self._usage.wrapper.dim
        return info.shape is not None and info.shape.sizes[dim : dim + 1] == (self._rows,)

    def _counts_all_rows(self, arg: cst.CSTNode) -> bool:
        """Return whether it counts all rows, as in `view(batch * length, classes)`. In a replica it must be -1."""
        view = self._source.parent(arg)
        if not (isinstance(view, cst.Call) and last_name(view) in ("view", "reshape") and arg in view.args[:1]):
            return False
        size, result = self._case.seen(view.args[0].value), self._case.seen(view)
        is_number = size.name == "builtins.int" if size else isinstance(view.args[0].value, cst.Integer)
        has_no_free_size = "-1" not in (self._source.code(other.value) for other in view.args)
        return is_number and has_no_free_size and self._has_whole_rows(result) and self._is_free(arg)

    def _has_whole_rows(self, info: ValueInfo | None) -> bool:
        sizes = info.shape.sizes if info and info.shape else ()
        return bool(sizes and self._rows and sizes[0] % self._rows == 0 and not self._usage.wrapper.dim)

    def _is_flattened_batch(self, node: cst.BaseExpression, info: ValueInfo) -> bool:
        """Return whether it is a flattened batch.

        As after `mask = mask.view(-1)`. A constant of such a length is told apart by being made outside the step.
        """
        if not (info.shape and len(info.shape.sizes) == 1 and self._has_whole_rows(info) and root_of(node)):
            return False
        source = self._source
        around = source.around(self._slice.call)
        step = next(outer for outer in around if isinstance(outer, Loop | Body))
        return any(source.holds(step, store) for store in flow.stores_to(source, node))

    def _add_flattened_batch(self, node: cst.BaseExpression) -> None:
        named = (given for _, given in self.arguments.values() if root_of(unmoved(given)))
        batch = next((given for given in named if (info := self._case.seen(given)) and self.is_batch(info)), None)
        if batch is None:
            raise NoPatch(f"`{self._source.code(node)}` is flat, so the wrapper cannot split it by samples.")
        rows = f"{self._source.code(unmoved(batch))}.size(0)"
        self._add_argument(node, "targets", f"{self._source.code(node)}.view({rows}, -1)")
        self._changes[node] = cst.parse_expression(f"{self._names[self._identity(node)]}.flatten()")

    def _name_for(self, node: cst.BaseExpression, otherwise: str) -> str:
        while isinstance(node, cst.Call | cst.Subscript) and not isinstance(key_of(node), str):
            inner = node.value if isinstance(node, cst.Subscript) else getattr(node.func, "value", None)
            info = self._case.seen(inner) if isinstance(inner, cst.BaseExpression) else None
            if info is None or info.kind != "tensor" or not isinstance(inner, cst.BaseExpression):
                return otherwise
            node = inner
        word = str(key_of(node) or last_name(node)).lstrip("_")
        return word if re.fullmatch(r"[A-Za-z]\w*", word, re.ASCII) else otherwise

    def _identity(self, node: cst.BaseExpression) -> object:
        """Return a key that is the same for two expressions that surely have the same value."""
        plain = node
        while (
            isinstance(plain, cst.Call) and isinstance(plain.func, cst.Attribute) and last_name(plain) in _CONVERSIONS
        ):
            plain = plain.func.value
        return self._source.code(node) if root_of(plain) else node

    def _add_argument(self, node: cst.BaseExpression, otherwise: str, code: str) -> None:
        if (key := self._identity(node)) not in self._names:
            wanted = self._name_for(node, otherwise)
            # In `targets = targets.view(...)` the parameter is the variable.
            is_rebound = isinstance(node, cst.Name) and wanted in self._bound and wanted not in self.arguments
            self._names[key] = wanted if is_rebound else self.local(wanted, otherwise)
            self.arguments[self._names[key]] = code, node
            info = self._case.seen(node)
            if self.batch is None and not is_rebound and info is not None and self.is_batch(info):
                self.batch = self._names[key]
        self._changes[node] = cst.Name(self._names[key], node.lpar, node.rpar)

    def _add_member(self, node: cst.BaseExpression, otherwise: str, info: ValueInfo) -> None:
        if info.kind == "tensor" and info.device != self._usage.source_device:
            raise NoPatch(f"The loss reads `{self._source.code(node)}`, which is not on the wrapper's first GPU.")
        if (key := ("member", self._identity(node))) not in self._names:
            taken = {*_OF_A_MODULE, *(member.name for member in self.members)}
            name = self._names[key] = unused_name(self._name_for(node, otherwise), taken)
            is_buffer = (info.kind == "tensor" or otherwise in _PER_CLASS) and not info.name.endswith(".Parameter")
            setup = (
                f"self.register_buffer({self._edit.literal(name)}, {name})" if is_buffer else f"self.{name} = {name}"
            )
            self.members.append(Member(name, node, [setup]))
        self._changes[node] = cst.parse_expression(f"self.{self._names[key]}")

    def member_for(self, node: cst.BaseExpression) -> Member:
        name = self._names["member", self._identity(node)]
        return next(member for member in self.members if member.name == name)
