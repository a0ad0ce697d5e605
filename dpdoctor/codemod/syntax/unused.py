"""Finds the top-level functions and classes that nothing names, so that no line of them can run."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

import libcst as cst

from dpdoctor.codemod.syntax.source import Source, last_name, walk

# These can reach any definition, by a name that comes from outside the source.
_FINDS_ANYTHING = {"globals", "eval", "exec", "import_module", "__import__", "instantiate", "Fire", "__subclasses__"}
_FINDS_IN_A_MODULE = {"getattr", "vars", "getmembers"}


def unused_definitions(sources: Sequence[Source]) -> set[cst.CSTNode]:
    searched: set[str] = set()
    for source in sources:
        tables = [node.value for node in source.attributes if node.attr.value == "__dict__"]
        for call in source.calls:
            is_method = last_name(call) in ("eval", "exec") and isinstance(call.func, cst.Attribute)
            if last_name(call) in _FINDS_ANYTHING and not is_method:
                return set()
            tables += [call.args[0].value] if last_name(call) in _FINDS_IN_A_MODULE and call.args else []
        for table in tables:
            if isinstance(table, cst.Subscript) and last_name(table.value) == "modules":
                return set()
            searched.add(source.imported_name(table).rpartition(".")[2])
    # Each top-level statement's words, also those in its strings. An import names without using, unless it renames.
    words: dict[cst.CSTNode, set[str]] = {}
    unused: dict[cst.CSTNode, str] = {}
    for source in sources:
        is_searched = not searched.isdisjoint(filter(None, source.path.removesuffix(".py").split(os.sep)))
        for statement in source.module.body:
            code = source.code(statement)
            is_import = isinstance(statement, cst.SimpleStatementLine) and any(walk(statement, cst.ImportAlias))
            words[statement] = set(re.findall(r"\w+", code)) if not is_import or " as " in code else set()
            if isinstance(statement, cst.FunctionDef | cst.ClassDef) and not (statement.decorators or is_searched):
                unused[statement] = statement.name.value
    pending = [statement for statement in words if statement not in unused]
    while pending:
        named = words[pending.pop()]
        for definition in [definition for definition, name in unused.items() if name in named]:
            del unused[definition]
            pending.append(definition)
    return set(unused)
