"""What a patch is, and what its codemod is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import libcst as cst

from dpdoctor.analysis.usage import Usage
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.project import Files
from dpdoctor.codemod.syntax.editing import Edit, Replacement
from dpdoctor.codemod.syntax.origins import origins
from dpdoctor.codemod.syntax.source import NoPatch, Source, called, last_name
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import WITNESS, ModuleCall, ValueInfo
from dpdoctor.record.run import Run


@dataclass(frozen=True)
class Witnessed:
    """Both versions, with the values that must agree passed through the witness.

    A small weight would hide a wrong term in the whole loss, and a metric may not be read for many steps.
    """

    # Changes to the script as it is, which leave every line its number.
    before: dict[cst.CSTNode, Replacement]
    # The patched files, by real path.
    after: dict[str, bytes]


@dataclass(frozen=True)
class Patch:
    # What it does, as a sentence.
    summary: str
    # New contents, by real path.
    changes: dict[str, bytes]
    # The step by which the patched code has run.
    step: int = 1
    # Given what the proof ran: why the patch may go wrong later. The first reason makes it unsafe.
    doubts: Callable[[Coverage], Iterable[str]] = lambda coverage: [
        "Nothing checks it against the code that did not run."
    ]
    # The script's calls of modules still return the same, so those results are compared too.
    keeps_outputs: bool = True
    # It joins the chunks' losses, so the proof makes the chunks unequal.
    joins_chunks: bool = False
    witnessed: Witnessed | None = None
    # The codemod's next patch affects less code, so it is worth trying if this one is unsafe.
    has_narrower: bool = False
    # It runs a batch of this many rows or more in parts, so the proof compares gradients at the optimizer's steps.
    splits_batches_from: int | None = None
    # It changes dropout's masks or BatchNorm's statistics, so the proof does without both.
    changes_statistics: bool = False
    # Only the gradients that an optimizer steps on are averaged over the ranks, so the proof compares only those.
    defers_averaging: bool = False
    # The script reads some values from the host that it read from a GPU, so the proof compares the reads from both.
    moves_to_host: bool = False
    # Why values cannot show whether it is right, as a clause. Its profile is then its proof, and has no coverage.
    uncompared: str = ""


def no_doubts(coverage: Coverage) -> Iterable[str]:
    """Stand as the doubts of a patch that is right on every path. `profile` then needs no run to learn what ran."""
    return ()


def witnessed(edit: Edit, nodes: Sequence[cst.CSTNode], after: Mapping[cst.CSTNode, str]) -> Witnessed:
    """Witness these expressions, and some code after these lines."""
    before: dict[cst.CSTNode, Replacement] = dict.fromkeys(
        nodes, lambda node: cst.Call(cst.Name(WITNESS), [cst.Arg(node)])
    )
    for line, code in after.items():
        added = cst.Expr(cst.parse_expression(f"{WITNESS}({code})"))
        before[line] = lambda line, added=added: line.with_changes(body=[*line.body, added])  # type: ignore[misc]
    return Witnessed(before, edit.marked(WITNESS, nodes, after))


@dataclass(frozen=True)
class Case:
    run: Run
    site: Site
    usage: Usage | None
    files: Files
    # The user's files that the run imported.
    sources: list[Source]
    # An expression's value, or None if it never ran.
    seen: Callable[[cst.CSTNode], ValueInfo | None]
    # The calls in each model's forward pass.
    module_calls: Sequence[Sequence[ModuleCall]] = ()
    # The strategy that a patch has ported the script to since the run.
    ported_to: Literal["ddp", "fsdp"] | None = None

    def wrapper_call(self, site: Site | None) -> tuple[Source, cst.Call]:
        if site is None:
            raise NoPatch("The wrapper is called by a library, not by the script.")
        source = self.files.source(site.file)
        calls = [call for call in source.calls_at(site.line) if self.calls_wrapper(call)]
        if len(calls) != 1:
            how = "more than once" if calls else "through other code"
            raise NoPatch(f"{site.file}:{site.line} calls the wrapper {how}.")
        return source, calls[0]

    def calls_wrapper(self, call: cst.CSTNode) -> bool:
        info = self.seen(called(call)) if isinstance(call, cst.Call) else None
        return info is not None and info.kind == "wrapper"

    def steady_entry(self, source: Source, call: cst.Call) -> Site | None:
        """Return where the called function begins, unless the call gives it an argument that is None only at times."""
        for arg in (arg for arg in call.args if last_name(arg.value) != "None"):
            info = self.seen(arg.value)
            is_none = info is not None and info.name == "builtins.NoneType"
            given = (last_name(origin) for _, origin in origins(self.sources, source, arg.value))
            if arg.star or is_none or not {"None", "get"}.isdisjoint(given):
                return None
        info = self.seen(called(call))
        return info.code_at if info else None


# Yields patches to try in turn, or raises NoPatch.
Codemod = Callable[[Case], Iterator[Patch]]
