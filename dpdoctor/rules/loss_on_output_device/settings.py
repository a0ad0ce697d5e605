"""The settings of a loss of the user's that choose its way through its code. The patch checks them as it runs."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.doubts import begins_at
from dpdoctor.codemod.moves import unmoved
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.origins import origins
from dpdoctor.codemod.syntax.source import Loop, Source, expressions_in, last_name, root_of, walk
from dpdoctor.codemod.wrapping import plainness
from dpdoctor.rules.loss_on_output_device.slicing import Slice

_JOINING = ("reduction", "ignore_index")
_OF_A_CRITERION = (*_JOINING, "weight")


class Settings:
    """Of one call of a criterion or a function that the user wrote."""

    def __init__(self, case: Case, found: Slice, call: cst.Call) -> None:
        source = found.source
        self._case, self._source, self._call, self._is_derived = case, source, call, found.depends_on_outputs
        info = case.seen(call.func)
        assert info is not None and info.code_at is not None
        self._info, self._owner = info, source.code(unmoved(call.func))
        self.code_at = info.code_at
        # The criterion's class is checked too.
        self.is_checked = info.kind == "module" and root_of(unmoved(call.func)) is not None
        # Tests and arguments in the user's code that are the same whenever the checks pass.
        self.settled: set[cst.CSTNode] = set()
        self._attributes: dict[str, str] = {}
        self._checks: list[str] = []
        # The calls of torch's criteria that the criterion holds. Those are checked too.
        self.inner_calls: list[cst.Call] = []
        path = os.path.realpath(info.code_at.file)
        for home in (other for other in case.sources if other.path == path):
            for entry in (each for each in home.functions if begins_at(home, each, info.code_at.line)):
                self._settle_all(home, entry)

    def checks(self, edit: Edit) -> Iterator[str]:
        if self.is_checked:
            values = {name: ast.literal_eval(value) for name, value in self._attributes.items()}
            if (kind := self._name_of_class()) is None:
                kind = f"type({self._owner})"
                yield f"{kind}.__name__ == {edit.literal(self._info.short_name)}"
            yield plainness(edit, self._call, self._owner, kind, **values)
        for name in dict.fromkeys(map(last_name, self.inner_calls)):
            inner = self._info.criteria[name]
            values = {key: ast.literal_eval(inner.settings[key]) for key in _OF_A_CRITERION if key in inner.settings}
            kind = f"{edit.library('torch.nn')}.{inner.short_name}"
            yield plainness(edit, self._call, f"{self._owner}.{name}", kind, **values)
        yield from self._checks

    def _name_of_class(self) -> str | None:
        """Return how the file spells the criterion's class, if the name is there on every path."""
        source = self._source
        for other, origin in origins(self._case.sources, source, unmoved(self._call.func)):
            root = root_of(origin.func) if isinstance(origin, cst.Call) and other is source else None
            if root is None or last_name(origin) != self._info.short_name:
                continue
            for name in source.mentions(root) if source.is_global(root) else ():
                line = source.statement_of(name)
                is_made = isinstance(line, cst.ClassDef) and line.name is name
                is_made = is_made or any(isinstance(o, cst.Import | cst.ImportFrom) for o in source.around(name))
                if is_made and source.parent(line) is source.module and source.start(line) < source.start(self._call):
                    return source.code(cst.ensure_type(origin, cst.Call).func)
        return None

    def _settle_all(self, home: Source, entry: cst.FunctionDef) -> None:
        # A criterion's other methods have the same `self`.
        code = home.parent(entry) if self.is_checked and home.parent(entry) is not home.module else entry
        for call in walk(code, cst.Call) if self.is_checked else ():
            inner = self._info.criteria.get(last_name(call))
            if inner and home.code(call.func) == f"self.{last_name(call)}" and not inner.does_more:
                self.inner_calls += [call] * all(inner.settings.get(key, "None") for key in _OF_A_CRITERION)
        choices: list[cst.If | cst.IfExp] = [*walk(code, cst.If), *walk(code, cst.IfExp)]
        nodes = [choice.test for choice in choices]
        nodes += [arg.value for arg in walk(code, cst.Arg) if last_name(arg.keyword or arg) in _JOINING]
        for node in nodes:
            body = home.body_of(node)
            if body is entry and _asks_for_a_rank(home, node) and (checks := self._checks_of_ranks()):
                self.settled.add(node)
                self._checks += checks
            if getattr(getattr(body, "name", None), "value", None) in ("__init__", None) or any(walk(node, cst.Call)):
                continue
            parts = [part for part in expressions_in(node) if _is_whole_reference(home, part)]
            found = [self._check_of(home, entry, part) for part in parts]
            if None not in found and not any(walk(node, cst.Subscript)):
                self.settled.add(node)
                for check in filter(None, found):
                    if isinstance(check, str):
                        self._checks.append(check)
                    else:
                        self._attributes |= check

    def _checks_of_ranks(self) -> list[str]:
        """Return checks of the targets' dimensions, which decide those of the outputs that a loss can take."""
        given = (unmoved(arg.value) for arg in self._call.args if not self._is_derived(arg.value))
        seen = [(node, info.shape) for node in given if (info := self._case.seen(node)) and info.shape]
        if not all(root_of(node) for node, _ in seen):
            return []
        return [f"{self._source.code(node)}.dim() == {len(shape.sizes)}" for node, shape in seen]

    def _check_of(self, home: Source, entry: cst.FunctionDef, part: cst.BaseExpression) -> str | dict[str, str] | None:
        """Return a check, or the criterion's attribute with its value. "" if it needs none, and None if it has none."""
        test = home.parent(part)
        asks_for_none = isinstance(test, cst.Comparison) and [
            (isinstance(other.operator, cst.Is | cst.IsNot), last_name(other.comparator)) for other in test.comparisons
        ] == [(True, "None")]
        if isinstance(part, cst.Attribute):
            name = part.attr.value
            if not (self.is_checked and home.code(part.value) == "self" and name in self._info.settings):
                return None
            value = self._info.settings[name]
            if asks_for_none and value != "None":
                return f"{self._owner}.{name} is not None"
            return {name: value} if value and name not in ("module", "kind", "edit", "user") else None
        stores = [store for store in home.mentions(cst.ensure_type(part, cst.Name)) if home.is_stored(store)]
        parameter = home.parent(stores[0]) if len(stores) == 1 else None
        if not isinstance(parameter, cst.Param) or home.body_of(parameter) is not entry or parameter.star:
            return None
        is_direct = self.is_checked or self._info.name.endswith(f".{entry.name.value}")
        if not is_direct or entry.decorators or any(arg.star for arg in self._call.args):
            return None
        given = [arg.value for arg in self._call.args if parameter in flow.parameters_for(entry, self._call, arg)]
        value_given = given[0] if given else parameter.default
        if value_given is None or _is_literal(value_given):
            return None if value_given is None else ""
        info = self._case.seen(value_given) if given and root_of(value_given) else None
        if info is None or not info.literal or asks_for_none:
            return None
        operator = "is" if info.literal in ("None", "True", "False") else "=="
        return f"{self._source.code(value_given)} {operator} {info.literal}"


def _asks_for_a_rank(source: Source, test: cst.BaseExpression) -> bool:
    """Return whether it is a test such as `logits.dim() > 2`, of an argument as it was given."""
    found = re.fullmatch(
        r"(\w+)\.(?:dim\(\)|ndim)\s*[<>=!]+\s*\d|len\((\w+)\.shape\)\s*[<>=!]+\s*\d", source.code(test)
    )
    name = next((name for name in walk(test, cst.Name) if found and name.value in found.groups()), None)
    if name is None or any(isinstance(outer, Loop) for outer in source.around_in_body(test)):
        return False
    earlier = [n for n in source.mentions(name) if source.is_stored(n) and source.start(n) < source.start(test)]
    return len(earlier) == 1 and isinstance(source.parent(earlier[0]), cst.Param)


def _is_literal(node: cst.CSTNode) -> bool:
    return all(name.value in ("True", "False", "None") for name in walk(node, cst.Name))


def _is_whole_reference(source: Source, node: cst.BaseExpression) -> bool:
    is_reference = isinstance(node, cst.Name | cst.Attribute) and not _is_literal(node)
    return is_reference and not isinstance(source.parent(node), cst.Attribute)
