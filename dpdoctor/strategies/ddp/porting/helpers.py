"""Writes the module of helpers that a port imports, with only those that it uses."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from importlib import resources


def helper_module(used: Iterable[str], replacements: str = "") -> str:
    """Return the module's text. Definitions in `replacements` are added, in place of any of the same name."""
    template = (resources.files(__package__) / "ddp_utils.py.in").read_text()
    imports: dict[str, str] = {}
    definitions: dict[str, tuple[str, set[str]]] = {}
    for text in (template, replacements):
        for node in ast.parse(text).body:
            code = "\n".join(text.split("\n")[_first_line(node) - 1 : node.end_lineno])
            if isinstance(node, ast.Import | ast.ImportFrom):
                imports[code] = node.names[0].asname or node.names[0].name
            elif name := ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", ""):
                definitions[name] = code, {found.id for found in ast.walk(node) if isinstance(found, ast.Name)}
    needed = list(used)
    for name in needed:
        needed += definitions[name][1].difference(needed) if name in definitions else ()
    lines = [code for code, name in imports.items() if name in needed]
    standard, others = [line for line in lines if "torch" not in line], [line for line in lines if "torch" in line]
    head = "\n\n".join(filter(None, [template.partition("\n")[0], "\n".join(standard), "\n".join(others)]))
    return "\n\n\n".join([head, *(code for name, (code, _) in definitions.items() if name in needed)]) + "\n"


def _first_line(node: ast.stmt) -> int:
    return min(found.lineno for found in (node, *getattr(node, "decorator_list", ())))
