"""A script that is being ported: its files, what a run showed of it, and the changes so far."""

from __future__ import annotations

import ast
import contextlib
import difflib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import libcst as cst

from dpdoctor.codemod.project import Files, Project
from dpdoctor.codemod.syntax.editing import Edit, Edits, unused_name
from dpdoctor.codemod.syntax.source import Block, NoPatch, Source, last_name, walk
from dpdoctor.record.basics import Site
from dpdoctor.record.porting import PortFacts, Stack
from dpdoctor.record.run import Run

Statement = tuple[Source, cst.BaseStatement]


@dataclass(frozen=True)
class Study:
    """What one run showed of a script. Ports are written from it with no further run."""

    run: Run
    facts: PortFacts
    project: Project
    # The user's files that the run imported, and the one that it began with.
    files: list[str]
    main: str
    # Where the script's imports look first.
    folder: str
    # What Python was given: the script and its arguments.
    arguments: list[str]
    # The files that ran with other contents than are on disk.
    patched: Mapping[str, bytes] = field(default_factory=dict)


def reference(source: Source, node: cst.CSTNode) -> str:
    """Return the code of a variable, an attribute or an item as the run's facts spell it, and otherwise ""."""
    if isinstance(node, cst.Name | cst.Attribute | cst.Subscript):
        with contextlib.suppress(SyntaxError):
            return ast.unparse(ast.parse(f"({source.code(node)})"))
    return ""


def called(function: str, *arguments: cst.BaseExpression | str) -> cst.Call:
    values = (cst.parse_expression(value) if isinstance(value, str) else value for value in arguments)
    return cst.Call(cst.parse_expression(function), [cst.Arg(value) for value in values])


class Script:
    def __init__(self, study: Study, patched: Mapping[str, bytes]) -> None:
        """`patched` are the contents to start from. They may hold patches that the run did not have."""
        self.study, self.facts, self._patched = study, study.facts, patched
        self._files = Files(study.project, patched)
        self.main = self._files.source(study.main)
        self.used_helpers: set[str] = set()
        # Definitions that replace those of the same names among the helpers.
        self.helper_texts: list[str] = []
        # What changes about the training, and why the port may go wrong later. Each is a sentence.
        self.notes: list[str] = []
        self.doubts: list[str] = []
        # Some loss has no count, so a short last batch weighs its samples a little unequally.
        self.weighs_ranks_alike = False
        self._edits = Edits()
        self._changes: dict[Source, dict[cst.CSTNode, list[Callable[[Any], Any]]]] = defaultdict(dict)
        self._headers: dict[Source, dict[cst.CSTNode, str]] = defaultdict(dict)
        # The statements that new lines stand next to.
        self._anchors: set[cst.CSTNode] = set()
        self._done: set[tuple[str, cst.CSTNode]] = set()
        self._statements = cache(lambda source: list(walk(source.module, cst.BaseStatement)))  # type: ignore[type-abstract]
        self._line_map = cache(self._map_lines)

    @cached_property
    def module(self) -> str:
        """Return the name of the module of helpers, which no file or variable of the script has."""
        taken = {name.removesuffix(".py") for name in os.listdir(self.study.folder)}
        taken |= {word for text in self._texts.values() for word in re.findall(r"ddp_utils\d*", text)}
        return unused_name("ddp_utils", taken)

    @cached_property
    def _texts(self) -> dict[str, str]:
        texts = {}
        for file in self.study.files:
            with contextlib.suppress(OSError):
                texts[file] = self._content(file, self._patched).decode(errors="replace")
        return texts

    def _content(self, file: str, patched: Mapping[str, bytes]) -> bytes:
        path = os.path.realpath(file)
        return patched.get(path) or self.study.project.original(path)

    def sources_with(self, pattern: str) -> list[Source]:
        """Return the files whose text has the pattern. The others need not be parsed."""
        return self._files.sources(file for file, text in self._texts.items() if re.search(pattern, text))

    def calls(self, names: str) -> list[tuple[Source, cst.Call]]:
        """Return the calls whose last name matches this pattern."""
        sources = self.sources_with(rf"\b({names})\s*\(")
        return [(source, call) for source in sources for call in source.calls if re.fullmatch(names, last_name(call))]

    def _map_lines(self, file: str) -> dict[int, int]:
        """Return where each line that ran is now."""
        old, new = ([line.strip() for line in self._content(file, version).splitlines()] for version in
                    (self.study.patched, self._patched))  # fmt: skip
        lines = {}
        for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
            for line in range(start, end) if new_end > new_start else ():
                if old[start:end] == new[new_start:new_end]:
                    lines[line + 1] = line - start + new_start + 1
                else:
                    likeness = {
                        n: difflib.SequenceMatcher(None, old[line], new[n]).ratio() for n in range(new_start, new_end)
                    }
                    lines[line + 1] = max(likeness, key=likeness.__getitem__) + 1
        return lines

    def line(self, site: Site) -> tuple[Source, int]:
        source = self._files.source(os.path.relpath(site.file))
        if (line := self._line_map(site.file).get(site.line)) is None:
            raise NoPatch(f"An earlier patch removed {source.shown}:{site.line}, which the port depends on.")
        return source, line

    def at(self, site: Site) -> Statement:
        """Return the innermost statement on the line."""
        source, line = self.line(site)
        found = [statement for statement in self._statements(source) if line in source.lines(statement)]
        return source, source.statement_of(found[-1]) if found else source.module.body[0]

    def calls_at(self, site: Site) -> list[tuple[Source, cst.Call]]:
        source, line = self.line(site)
        return [(source, call) for call in source.calls_at(line)]

    def along(self, stack: Stack) -> Iterator[Statement]:
        """Yield the statement of each line of the stack, in the files that can be patched."""
        for site in stack:
            with contextlib.suppress(NoPatch):
                yield self.at(site)

    @cached_property
    def training(self) -> list[Statement]:
        """Return the statements that lead to a wrapper's call, a backward pass or an optimizer's step."""
        facts = self.facts
        stacks = [found.stack for found in facts.backward_passes] + facts.optimizer_steps
        stacks += [stack for wrapper in facts.wrappers for stack in wrapper.calls]
        return list(dict.fromkeys(place for stack in stacks for place in self.along(stack)))

    @cached_property
    def training_loops(self) -> dict[cst.For | cst.While, Source]:
        around = ((loop, source) for source, node in self.training for loop in source.around_in_body(node))
        return {loop: source for loop, source in around if isinstance(loop, cst.For | cst.While)}

    def is_early(self, source: Source, node: cst.CSTNode) -> bool:
        """Return whether the code is part of the set-up, as far as its place in its own function shows."""
        if any(loop in self.training_loops for loop in source.around_in_body(node)):
            return False
        body = source.body_of(node)
        later = [found for other, found in self.training if other is source and source.body_of(found) is body]
        if isinstance(body, cst.FunctionDef) and not later:
            return body.name.value == "__init__"
        return all(source.start(node) < source.start(found) for found in later)

    def once(self, purpose: str, node: cst.CSTNode) -> bool:
        """Return True the first time that the node is met for this purpose."""
        is_new = (purpose, node) not in self._done
        self._done.add((purpose, node))
        return is_new

    def edit(self, source: Source) -> Edit:
        return self._edits[source]

    def helper(self, name: str) -> str:
        self.used_helpers.add(name)
        return f"{self.module}.{name}"

    def change(self, source: Source, node: cst.CSTNode, change: Callable[[Any], Any] | str) -> None:
        """Change the node. A function is given the node as earlier changes have left it."""
        self.edit(source)
        function = (lambda _: cst.parse_expression(change)) if isinstance(change, str) else change
        self._changes[source].setdefault(node, []).append(function)

    def pass_through(self, source: Source, node: cst.CSTNode, helper: str, *arguments: str) -> None:
        """Replace the expression with a helper's call on it."""
        if self.once(helper, node):
            name = self.helper(helper)
            self.change(source, node, lambda new: called(name, new, *arguments))
            parent = source.parent(node)
            if isinstance(parent, cst.If | cst.While):
                self.change(source, parent, _spaced)

    def insert(self, source: Source, statement: cst.CSTNode, code: str, after: bool = False) -> None:
        if self.once(code, statement):
            edit = self.edit(source)
            self._anchors.add(statement)
            (edit.insert_after if after else edit.insert_before)(statement, cst.parse_statement(code))

    def put_under(self, source: Source, statement: cst.CSTNode, header: str) -> None:
        """Put the statement under an `if` or a `with`, which it shares with like statements next to it."""
        self.edit(source)
        self._headers[source].setdefault(statement, header)

    def result(self) -> dict[str, bytes]:
        """Return the changed files. Each that uses a helper imports their module."""
        changed: dict[str, bytes] = {}
        for source, edit in self._edits.items():
            self._nest(source, edit)
            for node, functions in self._changes[source].items():
                edit.replace(node, lambda new, functions=functions: _in_turn(functions, new))
            changed |= edit.result()
            if f"{self.module}.".encode() in changed[source.path]:
                patched = Source(source.path, source.shown, changed[source.path])
                changed |= _with_import(patched, self.module)
        return changed

    def _nest(self, source: Source, edit: Edit) -> None:
        headers = self._headers[source]
        for statement, header in headers.items():
            before, after = source.siblings(statement)
            if any(headers.get(outer) == header for outer in source.around(statement)):
                continue
            if before and headers.get(before[-1]) == header and self._is_plain(source, statement):
                edit.remove(statement, keep="nothing")
                continue
            joined = []
            for following in after:
                if headers.get(following) != header or not self._is_plain(source, following):
                    break
                joined.append(following)

            def nested(new: Any, header: str = header, joined: list[Any] = joined) -> Any:
                outer: Any = cst.parse_statement(f"{header}:\n    pass")
                body = cst.IndentedBlock([new.with_changes(leading_lines=[]), *joined])
                return outer.with_changes(body=body, leading_lines=new.leading_lines)

            self.change(source, statement, nested)

    def _is_plain(self, source: Source, statement: cst.CSTNode) -> bool:
        """Return whether the statement has no change of its own, and so can be moved as it is."""
        changed = {*self._changes[source], *self._anchors}
        return changed.isdisjoint(walk(statement, cst.CSTNode))  # type: ignore[type-abstract]


def _spaced(statement: Any) -> Any:
    """Return the statement with a space after its keyword, which `if(x):` lacks."""
    name = "whitespace_before_test" if isinstance(statement, cst.If) else "whitespace_after_while"
    return statement.with_changes(**{name: cst.SimpleWhitespace(" ")})


def _in_turn(functions: Iterable[Callable[[Any], Any]], node: Any) -> Any:
    for function in functions:
        node = function(node)
    return node


def is_import(statement: cst.CSTNode) -> bool:
    return isinstance(statement, cst.SimpleStatementLine) and isinstance(statement.body[0], cst.Import | cst.ImportFrom)


def _with_import(source: Source, module: str) -> dict[str, bytes]:
    """Return the file with the helpers imported after the last import above their first use."""
    body, edit, line = source.module.body, Edit(source), cst.parse_statement(f"import {module}")
    first = next(place for place, statement in enumerate(body) if f"{module}." in source.code(statement))
    if imports := list(filter(is_import, body[:first])):
        edit.insert_after(imports[-1], line)
    else:
        edit.insert_before(body[first], line)
    return edit.result()


def outwards(source: Source, statement: cst.CSTNode) -> Iterator[cst.BaseStatement]:
    """Yield the statement, and then each that encloses it in its function."""
    for found in (statement, *source.around_in_body(statement)):
        if isinstance(found, cst.BaseStatement) and isinstance(source.parent(found), Block):
            yield found


def loads_samples(source: Source, node: cst.CSTNode) -> bool:
    """Return whether the node is in a data set's class, whose files are its own and may be used in a worker."""
    owner = next((found for found in source.around(node) if isinstance(found, cst.ClassDef)), None)
    return owner is not None and any(found.name.value == "__getitem__" for found in walk(owner, cst.FunctionDef))
