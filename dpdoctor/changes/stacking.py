"""Carries what a run showed over to a patched script, so that the next change needs no run of its own."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import os
from collections.abc import Mapping
from functools import cache

import libcst as cst

from dpdoctor.changes.statements import value_of
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax.source import Source, expressions_in, last_name, walk
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import ValueInfo
from dpdoctor.record.trace import Trace

# A line that a patch splits is followed to where these went.
_ACTIONS = ("backward", "step")


def carried(case: Case, changes: Mapping[str, bytes]) -> Case:
    """Return the case with these new contents. Its run has the new lines, and the old figures.

    Any patch will do that leaves the training lines recognisable, such as the port to DDP.
    """
    files = case.files.changed(changes)
    sources = [files.source(source.shown) for source in case.sources]
    matches = {old.path: _Match(old, new) for old, new in zip(case.sources, sources, strict=True) if old is not new}
    sources += [
        files.source(os.path.relpath(path))
        for path in changes
        if not os.path.exists(path) and path not in {s.path for s in sources}
    ]

    @cache
    def moved(site: Site | None, to_action: bool = False) -> Site | None:
        match = matches.get(os.path.realpath(site.file)) if site else None
        return Site(site.file, match.line(site.line, to_action)) if site and match else site

    def stack(sites: list[Site]) -> list[Site]:
        return [moved(site) or site for site in sites]

    def trace(old: Trace) -> Trace:
        replace = dataclasses.replace
        return replace(
            old,
            calls=[replace(call, site=moved(call.site), stack=stack(call.stack)) for call in old.calls],
            direct_calls=[replace(call, stack=stack(call.stack)) for call in old.direct_calls],
            spans=[replace(span, site=moved(span.site, span.phase.endswith("backward"))) for span in old.spans],
            wrappers=[replace(wrapper, site=moved(wrapper.site)) for wrapper in old.wrappers],
            optimizers=[replace(o, site=moved(o.site), step_site=moved(o.step_site, True)) for o in old.optimizers],
            loaders=[replace(each, site=moved(each.site), built_at=moved(each.built_at)) for each in old.loaders],
        )

    def seen(node: cst.CSTNode) -> ValueInfo | None:
        match = next((match for match in matches.values() if node in match.nodes), None)
        if match is None:
            return case.seen(node)
        if (old := match.old_node(node)) is not None and (info := case.seen(old)) is not None:
            return info
        # A variable that the patch made, or a mention that it added.
        others = (match.old_node(other) for other in match.stand_ins(node))
        return next(filter(None, map(case.seen, filter(None, others))), None)

    run = dataclasses.replace(case.run, processes=list(map(trace, case.run.processes)))
    passes = [
        [dataclasses.replace(call, code_at=moved(call.code_at), built_at=moved(call.built_at)) for call in calls]
        for calls in case.module_calls
    ]
    return dataclasses.replace(case, run=run, files=files, sources=sources, seen=seen, module_calls=passes)


class _Match:
    """Two versions of a file, aligned by the names in them."""

    def __init__(self, old: Source, new: Source) -> None:
        self._old, self._new = old, new
        self.nodes: set[cst.CSTNode] = set(expressions_in(new.module))
        before, after = (list(walk(source.module, cst.Name)) for source in (old, new))
        matcher = difflib.SequenceMatcher(None, [n.value for n in before], [n.value for n in after], autojunk=False)
        runs = matcher.get_matching_blocks()
        self._olds = {after[j + k]: before[i + k] for i, j, size in runs for k in range(size)}
        self._by_line: dict[int, list[cst.Name]] = {}
        for name, earlier in self._olds.items():
            self._by_line.setdefault(old.lines(earlier)[0], []).append(name)

    def line(self, line: int, to_action: bool) -> int:
        names = self._by_line.get(line, [])
        called = [name for name in names if self._is_called(name) and (name.value in _ACTIONS) == to_action]
        if names:
            return self._new.lines((called or names)[0])[0]
        above = max((number for number in self._by_line if number < line), default=None)
        return line if above is None else self._new.lines(self._by_line[above][-1])[0] + line - above

    def _is_called(self, name: cst.Name) -> bool:
        calls = (outer for outer in itertools.islice(self._new.around(name), 2) if isinstance(outer, cst.Call))
        return any(last_name(call) == name.value for call in calls)

    def old_node(self, node: cst.CSTNode) -> cst.CSTNode | None:
        """Return the same expression in the old text."""
        name = next((self._olds[name] for name in walk(node, cst.Name) if name in self._olds), None)
        code = self._new.code(node).split()
        for found in (name, *self._old.around(name)) if name else ():
            if type(found) is type(node) and self._old.code(found).split() == code:
                return found
        return None

    def stand_ins(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """Return what has a variable's value too: its mentions since it was assigned, that value, and later ones."""
        match node:
            case cst.Call(func=cst.Attribute(value=inner, attr=cst.Name("float")), args=[]):
                return [inner, *self.stand_ins(inner)]
            case cst.Name():
                source = self._new
            case _:
                return []
        reads: list[list[cst.CSTNode]] = [[]]
        for other in source.mentions(node):
            value = value_of(source, other) if source.is_stored(other) else None
            # A cast leaves the value that the run saw.
            if source.is_stored(other) and not (value and source.code(value) == f"{node.value}.float()"):
                reads.append([value] if value else [])
            else:
                reads[-1].append(other)
        return next((found for found in reads if node in found), [])
