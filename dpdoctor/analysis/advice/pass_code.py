"""The statement that made an inspected pass: its names for the arguments, and edits to them."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from dpdoctor.analysis.advice.names import name_of
from dpdoctor.analysis.advice.statements import (
    call_named,
    calls_in,
    is_move,
    statement_or_head_at,
    unparsed,
    without_moves,
)
from dpdoctor.strategies.dp.inspected import InspectedPass


class PassCode:
    """The statement that made one forward pass."""

    def __init__(self, each: InspectedPass) -> None:
        self._each = each
        self.wrapper = name_of(each.run, each.wrapper)
        self.statement = statement_or_head_at(each.run, each.record.site)
        self.call = self._find_call()
        if self.call is not None and not calls_in(self.call.func):
            self.wrapper = ast.unparse(self.call.func).removesuffix(".forward")

    def _find_call(self) -> ast.Call | None:
        seen = self._each.record
        calls = [call for call in calls_in(self.statement) if (call.args or call.keywords) and not is_move(call)]
        for call in calls:
            if ast.unparse(call.func).removesuffix(".forward") == self.wrapper or call_named(call.func, "parallel"):
                return call
        # Inside a function the wrapper goes by another name, but its arguments still fit.
        paths = [tensor.path for tensor in seen.tensors] + [whole.path for whole in seen.whole]
        positions = [int(match[1]) for path in paths if (match := re.match(r"args\[(\d+)]", path))]
        fitting = [
            call
            for call in calls
            if len(call.args) > max(positions, default=-1)
            and bool(call.keywords) == bool(seen.keywords)
            and not re.match(r"(torch|F|nn|np)\.|(len|range|print)$", ast.unparse(call.func))
        ]
        return fitting[-1] if fitting else None

    def _locate(self, path: str) -> tuple[ast.expr | None, str, str]:
        """The argument's expression, the subscripts that lead on from it, and a name for it if it has none."""
        match = re.match(r"args\[(\d+)]|kwargs\['(\w+)']", path)
        if match is None:
            return None, "", "an argument"
        rest, call = path[match.end() :], self.call
        if match[2]:
            given = {keyword.arg: keyword.value for keyword in call.keywords} if call else {}
            if match[2] not in given and None in given:
                return given[None], f"[{match[2]!r}]{rest}", match[2] + rest
            return given.get(match[2]), rest, match[2] + rest
        place, names = int(match[1]), self._each.record.parameter_names
        is_plain = call and place < len(call.args) and not any(isinstance(arg, ast.Starred) for arg in call.args)
        node = call.args[place] if call and is_plain else None
        return node, rest, (names[place] if place < len(names) else f"args[{place}]") + rest

    def name(self, path: str) -> str:
        """As the caller names an argument, or else as `forward` does."""
        node, rest, fallback = self._locate(path)
        bare = without_moves(node) if node else None
        return ast.unparse(bare) + rest if isinstance(bare, ast.Name | ast.Attribute | ast.Subscript) else fallback

    def name_inside(self, path: str) -> str:
        return self._locate(path)[2]

    @property
    def first_input(self) -> str:
        """A tensor that `forward` has at hand."""
        batch = self._each.batch
        return self.name_inside(batch.path) if batch else "x"

    @property
    def called(self) -> str:
        return ast.unparse(self.call) if self.call else f"{self.wrapper}(...)"

    def changing(self, path: str, change: Callable[[str], str]) -> str:
        """Code that passes `change(argument)` in the argument's place."""
        node, rest, _ = self._locate(path)
        if node is None or rest or self.statement is None:
            return f"{self.name(path)} = {change(self.name(path))}"
        new = ast.Name(change(ast.unparse(node)))

        class Swap(ast.NodeTransformer):
            def visit(self, found: ast.AST) -> ast.AST:
                return new if found is node else self.generic_visit(found)

        return unparsed(Swap().visit(self.statement))
