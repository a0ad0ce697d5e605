"""A file of the user's, parsed, with what surrounds each node."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

import libcst as cst
from libcst import metadata

N = TypeVar("N", bound=cst.CSTNode)

Loop = cst.For | cst.While
Block = cst.IndentedBlock | cst.Module
Body = cst.FunctionDef | cst.Lambda | cst.Module
MAY_NOT_RUN = cst.IfExp | cst.BooleanOperation | cst.Lambda | cst.BaseComp


class NoPatch(Exception):
    """Why there is no safe patch, in a sentence for the user."""


class HarmfulFix(NoPatch):
    """There is no patch, and the rule's general fix would break the script at this line too."""


def walk(node: cst.CSTNode, kind: type[N]) -> Iterator[N]:
    """Yield the nodes of this kind in the order of the text."""
    pending = [node]
    while pending:
        found = pending.pop()
        if isinstance(found, kind):
            yield found
        pending += reversed(found.children)


def expressions_in(node: cst.CSTNode) -> Iterator[cst.BaseExpression]:
    return walk(node, cst.BaseExpression)  # type: ignore[type-abstract]


def last_name(node: cst.CSTNode) -> str:
    """Return `c` of `a.b.c`, or of `a.b.c(...)`."""
    node = node.func if isinstance(node, cst.Call) else node
    return node.attr.value if isinstance(node, cst.Attribute) else node.value if isinstance(node, cst.Name) else ""


def called(call: cst.Call) -> cst.BaseExpression:
    """Return `model` of `model(x)`, and of `model.forward(x)`."""
    return call.func.value if isinstance(call.func, cst.Attribute) and call.func.attr.value == "forward" else call.func


def key_of(node: cst.CSTNode) -> int | str | None:
    """Return the literal in `x[0]` or `x["loss"]`."""
    match node:
        case cst.Subscript(
            slice=[cst.SubscriptElement(slice=cst.Index(value=cst.Integer() | cst.SimpleString() as k))]
        ):
            return k.evaluated_value if isinstance(k.evaluated_value, int | str) else None
    return None


def root_of(node: cst.CSTNode) -> cst.Name | None:
    """Return the name that a reference starts from. None for what computes, and so may differ when evaluated again."""
    if isinstance(node, cst.Attribute) or (isinstance(node, cst.Subscript) and key_of(node) is not None):
        return root_of(node.value)
    return node if isinstance(node, cst.Name) else None


def keyword(call: cst.Call, name: str, place: int | None = None) -> cst.Arg | None:
    positional = [arg for arg in call.args if arg.keyword is None and not arg.star]
    named = next((arg for arg in call.args if arg.keyword and arg.keyword.value == name), None)
    return named or (positional[place] if place is not None and place < len(positional) else None)


class Source:
    def __init__(self, path: str, shown: str, content: bytes) -> None:
        self.path, self.shown, self.content = path, shown, content
        try:
            self.module = cst.parse_module(content)
        except (cst.ParserSyntaxError, SyntaxError, UnicodeError, RecursionError):
            raise NoPatch(f"{shown} cannot be parsed.") from None
        if self.module.bytes != content:
            raise NoPatch(f"{shown} has layout that would not survive an edit, such as a form feed.")
        self._wrapper = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)

    @cached_property
    def _parents(self) -> Mapping[cst.CSTNode, cst.CSTNode]:
        return self._wrapper.resolve(metadata.ParentNodeProvider)

    @cached_property
    def _places(self) -> Mapping[cst.CSTNode, metadata.CodeRange]:
        return self._wrapper.resolve(metadata.PositionProvider)

    @cached_property
    def functions(self) -> list[cst.FunctionDef]:
        return list(walk(self.module, cst.FunctionDef))

    @cached_property
    def attributes(self) -> list[cst.Attribute]:
        return list(walk(self.module, cst.Attribute))

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def lines(self, node: cst.CSTNode) -> range:
        return range(self._places[node].start.line, self._places[node].end.line + 1)

    def where(self, node: cst.CSTNode) -> str:
        return f"{self.shown}:{self.lines(node)[0]}"

    def start(self, node: cst.CSTNode) -> tuple[int, int]:
        return self._places[node].start.line, self._places[node].start.column

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def around(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """Yield what encloses the node, from its parent out to the module."""
        while node is not self.module:
            yield (node := self._parents[node])

    def holds(self, outer: cst.CSTNode, inner: cst.CSTNode) -> bool:
        return outer is inner or any(found is outer for found in self.around(inner))

    def body_of(self, node: cst.CSTNode) -> cst.CSTNode:
        """Return the function that it runs in, or the module."""
        return next(found for found in self.around(node) if isinstance(found, Body))

    def around_in_body(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        for found in self.around(node):
            if isinstance(found, Body):
                return
            yield found

    def statement_of(self, node: cst.CSTNode) -> cst.BaseStatement:
        statements = (found for found in (node, *self.around(node)) if isinstance(found, cst.BaseStatement))
        # An `elif` is a statement too, but stands in no block.
        return next(found for found in statements if isinstance(self._parents[found], Block))

    def own_line(self, node: cst.CSTNode) -> cst.SimpleStatementLine:
        """Return its statement, which must be one that can be moved or replaced whole."""
        statement = self.statement_of(node)
        if not isinstance(statement, cst.SimpleStatementLine) or len(statement.body) > 1:
            raise NoPatch(f"The code at {self.where(node)} shares its line with another statement.")
        return statement

    def siblings(self, statement: cst.CSTNode) -> tuple[Sequence[cst.BaseStatement], Sequence[cst.BaseStatement]]:
        """Return the statements of its block that stand before it, and those after it."""
        block = self._parents[statement]
        assert isinstance(block, Block)
        place = next(place for place, found in enumerate(block.body) if found is statement)
        return block.body[:place], block.body[place + 1 :]

    def calls_at(self, line: int) -> list[cst.Call]:
        return [call for call in self.calls if line in self.lines(call)]

    @cached_property
    def calls(self) -> list[cst.Call]:
        return list(walk(self.module, cst.Call))

    @cached_property
    def variables(self) -> list[cst.Name]:
        """Return every name that is not an attribute's or a keyword's."""
        return [name for name in walk(self.module, cst.Name) if not self._is_label(name)]

    def _is_label(self, name: cst.Name) -> bool:
        parent = self._parents[name]
        return name is getattr(parent, "attr", None) or name is getattr(parent, "keyword", None)

    def is_stored(self, node: cst.CSTNode) -> bool:
        return self._wrapper.resolve(metadata.ExpressionContextProvider).get(node) is metadata.ExpressionContext.STORE

    def is_deleted(self, node: cst.CSTNode) -> bool:
        return self._wrapper.resolve(metadata.ExpressionContextProvider).get(node) is metadata.ExpressionContext.DEL

    def owner(self, name: cst.Name) -> metadata.Scope | None:
        """Return the scope that the variable lives in."""
        scope = self._wrapper.resolve(metadata.ScopeProvider).get(name)
        return next((found.scope for found in scope[name.value]), None) if scope is not None else None

    def is_global(self, name: cst.Name) -> bool:
        return isinstance(self.owner(name), metadata.GlobalScope | metadata.BuiltinScope | None)

    def imported_name(self, node: cst.CSTNode) -> str:
        """Return `torch.nn.functional.relu` for `F.relu`, `builtins.len` for `len`, and "" for what the file binds."""
        root = root_of(node)
        scope = self._wrapper.resolve(metadata.ScopeProvider).get(root) if root else None
        names = scope.get_qualified_names_for(node) if scope is not None else ()
        if any(found.source is metadata.QualifiedNameSource.LOCAL for found in names):
            return ""
        return min((found.name for found in names), default="")

    def mentions(self, name: cst.Name) -> list[cst.Name]:
        """Return the mentions of the same variable."""
        owner = self.owner(name)
        return [other for other in self.variables if other.value == name.value and self.owner(other) is owner]
