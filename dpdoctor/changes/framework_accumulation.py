"""Gradient accumulation where Trainer or Lightning runs the loop: a smaller batch, and that many more to a step."""

from __future__ import annotations

from typing import Literal

import libcst as cst

from dpdoctor.changes.batch_counts import check_lightnings_script, check_trainers_script
from dpdoctor.codemod.arguments import set_arguments, settings_call
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax.editing import Edits
from dpdoctor.codemod.syntax.source import NoPatch, Source, keyword, last_name, root_of, walk
from dpdoctor.record.trace import Loader

_TRAINERS_DEFAULT_BATCH = 8
# Lightning counts these in batches, not in optimizer steps.
_COUNTED_IN_BATCHES = ("limit_train_batches", "val_check_interval", "overfit_batches")


def accumulate_in_framework(case: Case, owner: Literal["trainer", "lightning"], count: int) -> dict[str, bytes]:
    edits = Edits()
    source, call = settings_call(case.sources, owner)
    loader = training_loader(case)
    if loader.drop_last:
        raise NoPatch("With drop_last, smaller batches would add samples and a step to each epoch.")
    if owner == "trainer":
        check_trainers_script(case.sources, source, call)
        gpus = max((len(call.devices) for trace in case.run.processes for call in trace.calls), default=1)
        _check_divides((loader.batch_size or 0) // max(gpus, 1), count)
        set_arguments(
            edits[source],
            call,
            per_device_train_batch_size=_scaled(
                source, keyword(call, "per_device_train_batch_size"), "//", count, _TRAINERS_DEFAULT_BATCH
            ),
            gradient_accumulation_steps=_scaled(source, keyword(call, "gradient_accumulation_steps"), "*", count, 1),
        )
        return edits.result()
    _check_divides(loader.batch_size or 0, count)
    _check_lightning(case, source, call, loader)
    steps = _scaled(source, keyword(call, "accumulate_grad_batches"), "*", count, 1)
    set_arguments(edits[source], call, accumulate_grad_batches=steps)
    there, built, size = _batch_size_argument(case, loader)
    check_lightnings_script(case.sources, there, built)
    edits[there].replace(size.value, _scaled(there, size, "//", count, 1))
    return edits.result()


def training_loader(case: Case) -> Loader:
    """Return the loader of the largest data set."""
    loaders = [loader for trace in case.run.processes for loader in trace.loaders]
    if not loaders:
        raise NoPatch("The run shows no DataLoader whose batch could be divided.")
    return max(loaders, key=lambda loader: loader.samples or 0)


def _check_divides(batch: int, count: int) -> None:
    if not batch or batch % count:
        raise NoPatch(f"Each GPU's batch{f' of {batch}' if batch else ''} does not divide into {count} equal parts.")


def _check_lightning(case: Case, source: Source, call: cst.Call, loader: Loader) -> None:
    for name in _COUNTED_IN_BATCHES:
        if (given := keyword(call, name)) and not isinstance(given.value, cst.Float):
            raise NoPatch(f"{name} at {source.where(call)} counts batches, which would be smaller.")
    for other in case.sources:
        for node in other.attributes:
            if node.attr.value == "automatic_optimization":
                raise NoPatch(f"{other.where(node)} takes optimization from Lightning, which then does not accumulate.")
    bodies = (f for other in case.sources for f in other.functions if f.name.value == "training_step")
    infos = (case.seen(found.value) for body in bodies for found in walk(body, cst.Return) if found.value)
    kinds = {term.kind for info in infos if info for terms in info.reductions.values() for term in terms}
    if not kinds or not kinds <= {"mean", "targets"}:
        raise NoPatch("Lightning averages the micro-batches' losses, and this loss is not a plain mean over samples.")


def _batch_size_argument(case: Case, loader: Loader) -> tuple[Source, cst.Call, cst.Arg]:
    site = loader.built_at
    for source in case.files.sources([site.file] if site else []):
        calls = [call for call in source.calls_at(site.line if site else 0) if last_name(call) == "DataLoader"]
        if len(calls) == 1 and (size := keyword(calls[0], "batch_size", 1)):
            return source, calls[0], size
    raise NoPatch("No one call of the script's gives the training DataLoader its batch_size.")


def _scaled(source: Source, given: cst.Arg | None, operator: Literal["*", "//"], count: int, default: int) -> str:
    value = given.value if given else cst.Integer(str(default))
    if isinstance(value, cst.Integer):
        return str(value.evaluated_value * count if operator == "*" else value.evaluated_value // count)
    code = source.code(value)
    return f"{code if root_of(value) else f'({code})'} {operator} {count}"
