"""Finds code that depends on the size or the number of a framework's batches, both of which accumulation changes."""

from __future__ import annotations

import re
from collections.abc import Sequence

import libcst as cst

from dpdoctor.codemod.syntax.source import NoPatch, Source, last_name, walk

# A loader that is handed on as an argument is known only by its name.
_A_LOADER, _NOT_FOR_TRAINING = re.compile(r"loader$|(^|_)dl$", re.IGNORECASE), re.compile(r"val|test", re.IGNORECASE)
_ONLY_SHOW = ("print", "info", "debug")
_LIGHTNINGS_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_TRAINERS_BATCH, _TRAINERS_COUNT = ("per_device_train_batch_size", "train_batch_size"), "gradient_accumulation_steps"


def check_lightnings_script(sources: Sequence[Source], built_in: Source, loader: cst.Call) -> None:
    """Raise NoPatch if the script counts the training loader's batches, or does something once for each."""
    names = _names_for(sources, built_in, loader)
    for source in sources:
        lengths = [call for call in source.calls if last_name(call) == "len" and call.args]
        counts: list[cst.CSTNode] = [call for call in lengths if _is_loader(last_name(call.args[0].value), names)]
        counts += [node for node in source.attributes if node.attr.value == "num_training_batches"]
        for node in (node for node in counts if not _is_only_shown(source, node)):
            raise NoPatch(
                f"{source.where(node)} uses {source.code(node)}, which would grow while the optimizer's steps do not. "
                "Use trainer.estimated_stepping_batches."
            )
        for hook in (found for found in source.functions if found.name.value in _LIGHTNINGS_BATCH_HOOKS):
            raise NoPatch(f"{hook.name.value} at {source.where(hook)} would run for each micro-batch.")


def check_trainers_script(sources: Sequence[Source], built_in: Source, settings: cst.Call) -> None:
    """Raise NoPatch if the script makes Trainer's loader itself, or computes with only one of the two settings."""
    names = _names_for(sources, built_in, settings)
    for source in sources:
        for method in (found for found in source.functions if found.name.value == "get_train_dataloader"):
            if all(last_name(node).lstrip("_") not in _TRAINERS_BATCH for node in walk(method, cst.Attribute)):
                raise NoPatch(f"get_train_dataloader at {source.where(method)} may choose a batch size of its own.")
        reads = [
            node
            for node in source.attributes
            if node.attr.value in (*_TRAINERS_BATCH, _TRAINERS_COUNT)
            and (last_name(node.value) in names or source.code(node.value) in ("self.args", "trainer.args"))
            and not source.holds(settings, node)
            and getattr(source.body_of(node), "name", cst.Name("_")).value != "get_train_dataloader"
            and not _is_only_shown(source, node)
        ]
        for node in reads:
            together = (other for other in reads if source.statement_of(other) is source.statement_of(node))
            if len({other.attr.value == _TRAINERS_COUNT for other in together}) == 1:
                raise NoPatch(f"{source.where(node)} uses {source.code(node)}, which would change.")


def _is_loader(name: str, names: set[str]) -> bool:
    return name in names or bool(_A_LOADER.search(name) and not _NOT_FOR_TRAINING.search(name))


def _is_only_shown(source: Source, node: cst.CSTNode) -> bool:
    return any(isinstance(outer, cst.Call) and last_name(outer) in _ONLY_SHOW for outer in source.around(node))


def _names_for(sources: Sequence[Source], built_in: Source, call: cst.Call) -> set[str]:
    """Return the variables and attributes that may hold the call's result, and the functions that may return it."""
    bindings: list[tuple[list[cst.CSTNode], list[cst.CSTNode]]] = []
    for source in dict.fromkeys([built_in, *sources]):
        for node in walk(source.module, cst.Assign):
            for target in (_parts(target.target) for target in node.targets):
                values = _parts(node.value)
                is_paired = len(target) == len(values)
                bindings += (
                    [([a], [b]) for a, b in zip(target, values, strict=True)] if is_paired else [(target, values)]
                )
        bindings += [([node.target], _parts(node.value)) for node in walk(source.module, cst.AnnAssign) if node.value]
        for found in walk(source.module, cst.Return):
            if found.value and isinstance(function := source.body_of(found), cst.FunctionDef):
                bindings.append(([function.name], _parts(found.value)))
    names: set[str] = set()
    while True:
        holding = (targets for targets, values in bindings if any(v is call or last_name(v) in names for v in values))
        if not (new := {last_name(target) for targets in holding for target in targets} - {"", *names}):
            return names
        names |= new


def _parts(node: cst.CSTNode) -> list[cst.CSTNode]:
    return [element.value for element in node.elements] if isinstance(node, cst.Tuple | cst.List) else [node]
