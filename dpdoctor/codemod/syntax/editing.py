"""Collects changes to one file, and makes them in the file's own style."""

from __future__ import annotations

import builtins
import dataclasses
import itertools
import keyword
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import libcst as cst

from dpdoctor.codemod.syntax.source import Block, NoPatch, Source, walk
from dpdoctor.notebook.code import is_notebook
from dpdoctor.notebook.document import fits_cells

# A node's replacement, or a function that makes it from the node with its parts replaced already.
Replacement = cst.CSTNode | Callable[[Any], cst.CSTNode]

# Which comments of a removed statement stay behind. With "nothing", the blank lines above it go too.
Kept = Literal["all", "above", "none", "nothing"]

_BLANK = cst.EmptyLine(indent=False)
_DEFINITION = cst.FunctionDef | cst.ClassDef


class _Replacer(cst.CSTTransformer):
    def __init__(self, changes: Mapping[cst.CSTNode, Replacement]) -> None:
        self._changes = changes

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        return applied(self._changes.get(original_node, updated_node), updated_node)


def applied(change: Replacement, node: cst.CSTNode) -> Any:
    return change if isinstance(change, cst.CSTNode) else change(node)


def replaced(node: cst.CSTNode, changes: Mapping[cst.CSTNode, Replacement]) -> Any:
    return node.visit(_Replacer(changes))


def with_arguments(call: cst.Call, arguments: Sequence[cst.Arg]) -> cst.Call:
    """Return the call with these arguments.

    The last argument keeps whatever closed the list, and new ones are laid out like the old.
    """
    if not arguments or not call.args:
        return call.with_changes(args=arguments)
    *others, last = arguments
    end = call.args[-1]
    between = call.args[0].comma if len(call.args) > 1 else cst.MaybeSentinel.DEFAULT
    if isinstance(between, cst.Comma) and next(walk(between, cst.Comment), None):
        between = cst.MaybeSentinel.DEFAULT
    closes = [arg.comma is end.comma and arg.whitespace_after_arg is end.whitespace_after_arg for arg in others]
    others = [
        arg.with_changes(comma=between, whitespace_after_arg=cst.SimpleWhitespace("")) if closed else arg
        for arg, closed in zip(others, closes, strict=True)
    ]
    return call.with_changes(
        args=[*others, last.with_changes(comma=end.comma, whitespace_after_arg=end.whitespace_after_arg)]
    )


def with_keyword(call: cst.Call, name: str, code: str) -> cst.Call:
    """Return the call with `name=code` as its last argument, in place of any of that name."""
    tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    others = [arg for arg in call.args if arg.keyword is None or arg.keyword.value != name]
    return with_arguments(call, [*others, cst.Arg(cst.parse_expression(code), cst.Name(name), tight)])


def operand(source: Source, node: cst.BaseExpression) -> str:
    """Return the expression's code, in parentheses where `and`, or a conditional expression, would take it apart."""
    is_loose = isinstance(node, cst.IfExp | cst.Lambda | cst.NamedExpr | cst.BooleanOperation) and not node.lpar
    return f"({source.code(node)})" if is_loose else source.code(node)


def unused_name(wanted: str, taken: Iterable[str]) -> str:
    forbidden = {*taken, *keyword.kwlist}
    return next(name for number in itertools.count(1) if (name := wanted + str(number) * (number > 1)) not in forbidden)


class Edit:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._changes: dict[cst.CSTNode, Replacement] = {}
        self._before: dict[cst.CSTNode, list[cst.BaseStatement]] = defaultdict(list)
        self._after: dict[cst.CSTNode, list[cst.BaseStatement]] = defaultdict(list)
        self._under_comments: dict[cst.CSTNode, cst.BaseStatement] = {}
        self._removed: dict[cst.CSTNode, Kept] = {}
        self._taken = {name.value for name in source.variables} | set(vars(builtins))
        self._imported: set[str] = set()
        self._helpers: dict[str, str] = {}
        quotes = Counter(text.quote for text in walk(source.module, cst.SimpleString))
        self._quote = "'" if quotes["'"] > quotes['"'] else '"'

    def name(self, wanted: str) -> str:
        """Return a name that the file does not use."""
        self._taken.add(name := unused_name(wanted, self._taken))
        return name

    def literal(self, value: int | str) -> str:
        if isinstance(value, str) and value.replace("-", "_").isidentifier():
            return f"{self._quote}{value}{self._quote}"
        return ascii(value)

    def library(self, module: str) -> str:
        """Return how the file spells `torch`, `torch.nn` or `copy.copy`. It is imported if need be."""
        top = module.partition(".")[0]
        spellings = dict(self._imports())
        if module in spellings or top in spellings:
            return spellings.get(module) or spellings[top] + module.removeprefix(top)
        if top not in self._imported:
            stored = (name.value for name in self.source.variables if self.source.is_stored(name))
            if top in (*stored, *spellings.values()):
                raise NoPatch(f"The patch needs the module {top}, and {self.source.shown} has a variable of that name.")
            self._imported.add(top)
            self._add_import(top)
        return module

    def _import_lines(self) -> list[cst.SimpleStatementLine]:
        lines = (found for found in self.source.module.body if isinstance(found, cst.SimpleStatementLine))
        return [line for line in lines if isinstance(line.body[0], cst.Import | cst.ImportFrom)]

    def _imports(self) -> Iterable[tuple[str, str]]:
        for statement in (part for line in self._import_lines() for part in line.body):
            if isinstance(statement, cst.Import):
                for alias in statement.names:
                    top = alias.evaluated_name.partition(".")[0]
                    yield (alias.evaluated_name, alias.evaluated_alias) if alias.evaluated_alias else (top, top)
            elif isinstance(statement, cst.ImportFrom) and statement.module and isinstance(statement.names, Sequence):
                for alias in statement.names:
                    name = alias.evaluated_name
                    yield f"{self.source.code(statement.module)}.{name}", alias.evaluated_alias or name

    def _add_import(self, module: str) -> None:
        """Add an import.

        Torch goes last, since a script may set its environment first. The rest go in order among the first.
        """
        lines = self._import_lines()
        if not lines:
            raise NoPatch(f"{self.source.shown} imports nothing at its top, so the patch's import has no place.")
        new = cst.parse_statement(f"import {module}")
        codes = [self.source.code(line.body[0]) for line in lines]
        later = (
            line
            for line, code in zip(lines, codes, strict=True)
            if "__future__" not in code and not "import " < code < f"import {module}"
        )
        first = None if module == "torch" else next(later, None)
        if first is None:
            self.insert_after(lines[-1], new)
        elif first.leading_lines and (earlier := self.source.siblings(first)[0]) and earlier[-1] in lines:
            self.insert_after(earlier[-1], new)
        else:
            self.insert_before(first, new)

    def replace(self, node: cst.CSTNode, replacement: Replacement | str) -> None:
        self._changes[node] = cst.parse_expression(replacement) if isinstance(replacement, str) else replacement

    def insert_before(self, statement: cst.CSTNode, *new: cst.BaseStatement) -> None:
        self._before[statement] += new

    def insert_after(self, statement: cst.CSTNode, *new: cst.BaseStatement) -> None:
        self._after[statement] += new

    def insert_under_comments(self, statement: cst.CSTNode, new: cst.BaseStatement) -> None:
        """Insert code before the statement, for code that the comments above it still describe."""
        self._under_comments[statement] = new

    def remove(self, statement: cst.CSTNode, keep: Kept = "all") -> None:
        self._removed[statement] = keep

    def forget(self, deleted: Iterable[cst.Name]) -> None:
        """Take variables that no longer exist out of `del` statements."""
        gone = set(deleted)
        for line in {self.source.own_line(name) for name in gone}:
            (statement,) = line.body
            assert isinstance(statement, cst.Del)
            target = statement.target
            parts = [part.value for part in target.elements] if isinstance(target, cst.Tuple) else [target]
            if kept := [self.source.code(part) for part in parts if part not in gone]:
                self.replace(target, ", ".join(kept))
            else:
                self.remove(line)

    def define(self, definition: cst.BaseStatement, used_by: cst.CSTNode) -> None:
        """Add a top-level definition right above the function that uses it, or below the others and the imports."""
        user = next(found for found in (used_by, *self.source.around(used_by)) if found in self.source.module.body)
        earlier, imports = self.source.siblings(user)[0], self._import_lines()
        anchors = [
            found
            for found in earlier
            if isinstance(user, _DEFINITION) or isinstance(found, _DEFINITION) or found in imports
        ]
        if not anchors:
            raise NoPatch(f"{self.source.shown} has no place for a helper above {self.source.where(used_by)}.")
        self.insert_after(anchors[-1], definition)

    def helper(self, wanted: str, template: str, used_by: cst.CSTNode, **parts: object) -> str:
        """Define a function, unless this patch or an earlier one has. Return its name, the template's `{name}`."""
        code = template.format(name=wanted, **parts)
        if code not in self._helpers:
            source = self.source
            above = (found for found in source.functions if source.start(found) < source.start(used_by))
            texts = (source.code(found).replace("\r\n", "\n") for found in above if found.name.value == wanted)
            if any(text.replace(source.module.default_indent, "    ").endswith(code) for text in texts):
                self._helpers[code] = wanted
            else:
                self._helpers[code] = self.name(wanted)
                self.define(cst.parse_statement(template.format(name=self._helpers[code], **parts)), used_by)
        return self._helpers[code]

    def result(self) -> dict[str, bytes]:
        """Return the file's new content, by its path."""
        path, made = self.source.path, self._made(self._changes, self._after)
        if is_notebook(path) and not fits_cells(self.source.content.decode(), made[path].decode()):
            raise NoPatch("The patch would change or move a line with a magic, such as %time.")
        return made

    def marked(self, function: str, nodes: Iterable[cst.CSTNode], after: Mapping[cst.CSTNode, str]) -> dict[str, bytes]:
        """Return the result, with these expressions, and some code after these lines, passed through a function."""
        changes = dict(self._changes)
        for node in nodes:
            change = changes.get(node, lambda same: same)
            changes[node] = lambda new, change=change: cst.Call(cst.Name(function), [cst.Arg(applied(change, new))])  # type: ignore[misc]
        added = {
            line: [*self._after.get(line, []), cst.parse_statement(f"{function}({code})")]
            for line, code in after.items()
        }
        return self._made(changes, {**self._after, **added})

    def _made(
        self, replacements: Mapping[cst.CSTNode, Replacement], after: Mapping[cst.CSTNode, list[cst.BaseStatement]]
    ) -> dict[str, bytes]:
        changes = dict(replacements)
        for block in {
            self.source.parent(found) for found in (*self._before, *self._under_comments, *after, *self._removed)
        }:
            assert isinstance(block, Block)
            changes[block] = lambda new, old=block: self._rearranged(old, new, after)  # type: ignore[misc]
        try:
            return {self.source.path: replaced(self.source.module, changes).bytes}
        except UnicodeError:
            raise NoPatch(f"The patch cannot be written in the encoding of {self.source.shown}.") from None

    def _rearranged(self, old: Block, new: Block, after: Mapping[cst.CSTNode, list[cst.BaseStatement]]) -> Block:
        body: list[Any] = []
        # Blank lines and comments that wait for the next statement.
        waiting: list[cst.EmptyLine] = []
        spaced = False
        for original, statement in zip(old.body, list[Any](new.body), strict=True):
            lines = [*waiting, *(line for line in statement.leading_lines if line.comment or not waiting)]
            blanks = list(itertools.takewhile(lambda line: line.comment is None, lines))
            comments, blanks, waiting = lines[len(blanks) :], [_BLANK] * 2 if spaced else blanks, []
            if added := self._before.get(original):
                is_paragraph = isinstance(statement, cst.BaseCompoundStatement)
                body += [added[0].with_changes(leading_lines=blanks), *added[1:]]
                blanks = blanks[:1] if is_paragraph else []
            kept = self._removed.get(original)
            lines = [] if kept == "nothing" else blanks if kept == "none" else [*blanks, *comments]
            if original in self._under_comments:
                body.append(self._under_comments[original].with_changes(leading_lines=lines))
                lines = []
            if kept is None:
                body.append(statement.with_changes(leading_lines=lines))
            else:
                waiting = [*lines, *_trailing_comment(statement)] if kept == "all" else lines
            # Imports come before the definitions that need them.
            added = sorted(after.get(original, []), key=lambda found: isinstance(found, _DEFINITION))
            for found in added:
                body.append(
                    found.with_changes(leading_lines=[_BLANK] * 2 if isinstance(found, _DEFINITION) else waiting)
                )
                waiting = []
            spaced = bool(added) and isinstance(added[-1], _DEFINITION)
        footer = [*waiting, *new.footer] if any(line.comment for line in waiting) else new.footer
        return dataclasses.replace(new, body=body, footer=footer)


def _trailing_comment(statement: cst.BaseStatement) -> list[cst.EmptyLine]:
    comment = statement.trailing_whitespace.comment if isinstance(statement, cst.SimpleStatementLine) else None
    return [cst.EmptyLine(comment=comment)] if comment else []


class Edits(dict[Source, Edit]):
    """One edit for each file."""

    def __missing__(self, source: Source) -> Edit:
        return self.setdefault(source, Edit(source))

    def result(self) -> dict[str, bytes]:
        return {path: content for edit in self.values() for path, content in edit.result().items()}
