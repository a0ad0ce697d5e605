"""Turns the script's statements into the body of a module's `forward`."""

from __future__ import annotations

import ast
import builtins
import re
from dataclasses import dataclass, field

_LIBRARIES = {"torch", "nn", "F", "np", "math"}
_SETTINGS = re.compile(r"[A-Z][A-Z0-9_]*|args|opts?|cfg|config|hparams|device")
# One value for each class, which must reach every replica whole.
_PER_CLASS = ("weight", "pos_weight")


@dataclass
class Rewriter(ast.NodeTransformer):
    """Turns the data that the statements read into parameters, and the script's objects into attributes."""

    call: ast.Call
    local: set[str] = field(default_factory=set)
    parameters: dict[str, str] = field(default_factory=dict)
    helpers: dict[str, str] = field(default_factory=dict)
    buffers: dict[str, str] = field(default_factory=dict)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        if node.arg not in _PER_CLASS or not _is_reference(node.value):
            return self.generic_visit(node)
        attribute = self.buffers.setdefault(ast.unparse(node.value), node.arg)
        return ast.keyword(node.arg, ast.parse(f"self.{attribute}", mode="eval").body)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = ast.unparse(node.func)
        if function == ast.unparse(self.call.func):
            node.func = ast.parse("self.net", mode="eval").body
        elif _is_reference(node.func) and self._is_the_scripts(node.func) and re.fullmatch(r"(self\.)?\w+", function):
            attribute = self.helpers.setdefault(function, function.rpartition(".")[2])
            node.func = ast.parse(f"self.{attribute}", mode="eval").body
        elif isinstance(node.func, ast.Attribute):
            node.func.value = self.visit(node.func.value)
        node.args = [self.visit(argument) for argument in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node

    def _visit_reference(self, node: ast.expr) -> ast.AST:
        is_fact = isinstance(node, ast.Attribute) and node.attr in ("shape", "device", "dtype", "T")
        if is_fact or not _is_reference(node) or not self._is_the_scripts(node):
            return self.generic_visit(node)
        text = ast.unparse(node)
        if text not in self.parameters:
            word = ["data", *re.findall(r"[A-Za-z_]\w*", text)][-1]
            while word in self.parameters.values() or (hasattr(builtins, word) and word != text):
                word += "_"
            self.parameters[text] = word
        return ast.Name(self.parameters[text], ast.Load())

    visit_Name = visit_Attribute = visit_Subscript = _visit_reference

    def _is_the_scripts(self, node: ast.expr) -> bool:
        root = re.split(r"\W", ast.unparse(node))[0]
        is_builtin = hasattr(builtins, root) and root != "input"
        return not (root in self.local or root in _LIBRARIES or is_builtin or _SETTINGS.fullmatch(root))


def _is_reference(node: ast.expr) -> bool:
    """A name, with attributes and keys after it. A slice is work on a tensor."""
    if isinstance(node, ast.Subscript):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        return all(isinstance(part, ast.Constant) for part in parts) and _is_reference(node.value)
    return _is_reference(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)
