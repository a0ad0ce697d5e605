"""Activation checkpointing of the model's repeated blocks.

The classes are changed, and never the instances. So state dicts keep their keys, and each of DataParallel's replicas
computes with its own weights.
"""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass

import libcst as cst

from dpdoctor.analysis.timeline import Change
from dpdoctor.changes import estimates
from dpdoctor.changes.base import SourceChange
from dpdoctor.changes.blocks import SEQUENTIAL, RepeatedBlock, chosen_blocks, kept_bytes
from dpdoctor.changes.training import forward_routes, loop_owner
from dpdoctor.codemod.arguments import set_arguments, settings_call
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.editing import Edit, Edits
from dpdoctor.codemod.syntax.source import NoPatch, Source, last_name, root_of, walk
from dpdoctor.record.basics import Site
from dpdoctor.record.proof import ModuleCall

_DECORATOR = '''\
def {name}(forward):
    """Computes the block again in the backward pass, instead of keeping its activations."""

    def run(self, *args, **kwargs):
        if not {torch}.is_grad_enabled():
            return forward(self, *args, **kwargs)
        return {checkpoint}(forward, self, *args, use_reentrant=False, **kwargs)

    return run
'''
_SEQUENTIAL = """\
class {name}({base}):
    forward = {decorator}({base}.forward)
"""
_LIBRARY_CLASS = "{kind}.forward = {decorator}({kind}.forward)"


@dataclass(frozen=True)
class Checkpointing(SourceChange):
    is_exact = True

    @property
    def name(self) -> str:
        return "checkpointing"

    def patch(self, case: Case) -> Patch:
        _check_not_checkpointed(case)
        edits = Edits()
        if model := _transformers_model(case):
            _enable_own(case, edits, model)
            return Patch("Transformers checkpoints the model's layers.", edits.result())
        blocks = chosen_blocks(case.module_calls)
        # The decorator must stand above its first use in each file.
        places = sorted(((*_place_of(case, block), block) for block in blocks), key=lambda p: p[0].start(p[1]))
        decorators: dict[Source, str] = {}
        for source, node, block in places:
            edit = edits[source]
            if source not in decorators:
                decorators[source] = _define_decorator(edit, node)
            _checkpoint(edit, node, block, decorators[source])
        names = " and ".join(dict.fromkeys(block.name for block in blocks))
        summary = f"Each {names} is computed again in the backward pass."
        return Patch(summary, edits.result(), changes_statistics=any(block.has_batch_norm for block in blocks))

    def effect(self, case: Case) -> str | None:
        with contextlib.suppress(NoPatch):
            if any(block.has_batch_norm for block in chosen_blocks(case.module_calls)):
                return "BatchNorm's running statistics are updated twice a step, so they follow recent batches more."
        return None

    def estimate(self, case: Case) -> Change:
        passes = case.module_calls
        if _transformers_model(case):
            # Checkpointing turns off the cache that the layers are given.
            passes = [[dataclasses.replace(call, obstacle=None) for call in calls] for calls in passes]
        try:
            blocks = chosen_blocks(passes)
        except NoPatch:
            return lambda same: same
        freed, largest = sum(block.freed_bytes for block in blocks), max(block.largest_bytes for block in blocks)
        return estimates.checkpointed(case.run, freed / kept_bytes(passes), largest / kept_bytes(passes))


def _check_not_checkpointed(case: Case) -> None:
    """Raise NoPatch if the backward pass computes blocks again already."""
    if any(call.is_recomputed for calls in case.module_calls for call in calls):
        raise NoPatch("The script already checkpoints activations.")


def _transformers_model(case: Case) -> ModuleCall | None:
    return next((call for calls in case.module_calls for call in calls if call.checkpoints_itself), None)


def _enable_own(case: Case, edits: Edits, model: ModuleCall) -> None:
    if loop_owner(case) == "trainer" and model.parent is None:
        source, call = settings_call(case.sources, "trainer")
        options = f"{{{edits[source].literal('use_reentrant')}: False}}"
        set_arguments(edits[source], call, gradient_checkpointing="True", gradient_checkpointing_kwargs=options)
        return
    source, calls = _calls_at(case, model.built_at, model.kind.partition(":")[2])
    statement = source.own_line(calls[0])
    targets = flow.targets_of(statement.body[0])
    value = getattr(statement.body[0], "value", None)
    if isinstance(statement.body[0], cst.Return) or len(targets) != 1 or root_of(targets[0]) is None or not value:
        raise NoPatch(f"The model that {source.where(statement)} builds is not assigned to a variable there.")
    inner = ".module" * any(last_name(call).endswith(("DataParallel", "DDP")) for call in walk(value, cst.Call))
    options = f"{{{edits[source].literal('use_reentrant')}: False}}"
    code = f"{source.code(targets[0])}{inner}.gradient_checkpointing_enable(gradient_checkpointing_kwargs={options})"
    edits[source].insert_after(statement, cst.parse_statement(code))


def _calls_at(case: Case, site: Site | None, name: str) -> tuple[Source, list[cst.Call]]:
    source = case.files.source(site.file) if site else None
    if site is None or source is None or not (calls := source.calls_at(site.line)):
        raise NoPatch(f"The script does not build its {name} itself.")
    return source, calls


def _place_of(case: Case, block: RepeatedBlock) -> tuple[Source, cst.CSTNode]:
    """Return the user's `forward`, the call that builds a Sequential, or for a library's class a training line."""
    first = block.calls[0]
    if first.kind == SEQUENTIAL:
        source, calls = _calls_at(case, first.built_at, "Sequential")
        calls = [call for call in calls if source.imported_name(call.func).endswith("nn.Sequential")]
        calls = [call for call in calls if first.built_at and source.lines(call)[0] == first.built_at.line]
        if len(calls) != 1:
            raise NoPatch("The model's repeated blocks are Sequentials that no one call of the script's builds.")
        return source, calls[0]
    if first.code_at is None:
        return forward_routes(case)[0][0]
    source = case.files.source(first.code_at.file)
    for found in walk(source.module, cst.ClassDef):
        methods = (f for f in source.functions if f.name.value == "forward" and source.parent(f) is found.body)
        for method in methods:
            lines = source.lines(method)
            if lines[0] - len(method.decorators) <= first.code_at.line <= lines[-1]:
                return source, method
    raise NoPatch(f"The forward of {block.name} is not defined in its class.")


def _define_decorator(edit: Edit, user: cst.CSTNode) -> str:
    torch, checkpoint = edit.library("torch"), _imported(edit, "torch.utils.checkpoint", "checkpoint")
    return edit.helper("checkpointed", _DECORATOR, user, torch=torch, checkpoint=checkpoint)


def _imported(edit: Edit, module: str, name: str) -> str:
    """Import a name from a module, and return what the file calls it."""
    source = edit.source
    top = (line for line in source.module.body if isinstance(line, cst.SimpleStatementLine))
    imports = [line for line in top if isinstance(line.body[0], cst.Import | cst.ImportFrom)]
    if any(source.code(line.body[0]) == f"from {module} import {name}" for line in imports):
        return name
    if not imports:
        raise NoPatch(f"{source.shown} imports nothing at its top, so the patch's import has no place.")
    is_taken = any(variable.value == name for variable in source.variables)
    own = edit.name(f"{module.partition('.')[0]}_{name}" if is_taken else name)
    place = [line for line in imports if "torch" in source.code(line.body[0])] or imports
    edit.insert_after(place[-1], cst.parse_statement(f"from {module} import {name}" + f" as {own}" * (own != name)))
    return own


def _checkpoint(edit: Edit, node: cst.CSTNode, block: RepeatedBlock, decorator: str) -> None:
    if isinstance(node, cst.FunctionDef):
        mark = cst.Decorator(cst.Name(decorator))
        edit.replace(node, lambda method: method.with_changes(decorators=[mark, *method.decorators]))
    elif isinstance(node, cst.Call):
        base = edit.source.code(node.func)
        template = _SEQUENTIAL.format(name="{name}", base=base, decorator=decorator)
        edit.replace(node.func, edit.helper("CheckpointedSequential", template, node))
    else:
        module, _, name = block.calls[0].kind.partition(":")
        outer, dot, inner = name.partition(".")
        kind = f"{_imported(edit, module, outer)}{dot}{inner}"
        top = next(outer for outer in (node, *edit.source.around(node)) if outer in edit.source.module.body)
        edit.insert_before(top, cst.parse_statement(_LIBRARY_CLASS.format(kind=kind, decorator=decorator)))
