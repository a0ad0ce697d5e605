"""Finds the lines that train, and says what runs them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import libcst as cst

from dpdoctor.codemod.arguments import settings_calls
from dpdoctor.codemod.base import Case
from dpdoctor.codemod.syntax.source import NoPatch, Source, last_name, walk
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Call, DirectCall

Line = tuple[Source, cst.BaseStatement]
CallPlace = tuple[Source, cst.Call]


def loop_owner(case: Case) -> Literal["trainer", "lightning"] | None:
    """Return the framework that runs the training loop. None if the script does, even with Accelerate or Fabric."""
    packages = {package for trace in case.run.processes for package in trace.frameworks}
    if not packages.isdisjoint({"lightning", "pytorch_lightning"}) and not settings_calls(case.sources, "fabric"):
        return "lightning"
    return "trainer" if "transformers" in packages and not backward_calls(case) else None


def training_calls(run: Run) -> list[Call | DirectCall]:
    """Return the calls of models that built a graph for training."""
    calls: list[Call | DirectCall] = [call for trace in run.processes for call in trace.calls if call.with_gradients]
    calls += [call for trace in run.processes for call in trace.direct_calls if call.graphs_used]
    return [call for call in calls if call.training] or calls


def backward_calls(case: Case) -> list[CallPlace]:
    """Return the script's own calls of `backward` that ran."""
    sites = {span.site for trace in case.run.processes for span in trace.spans if span.phase.endswith("backward")}
    return list(dict.fromkeys(calls_named(case, "backward", sites)))


def step_calls(case: Case) -> list[CallPlace]:
    """Return the first call of `step` of each optimizer."""
    sites = {optimizer.step_site for trace in case.run.processes for optimizer in trace.optimizers}
    return list(dict.fromkeys(calls_named(case, "step", sites)))


def calls_named(case: Case, name: str, sites: Iterable[Site | None]) -> Iterator[CallPlace]:
    for site in sorted(filter(None, sites)):
        for source in case.files.sources([site.file]):
            yield from ((source, call) for call in source.calls_at(site.line) if last_name(call) == name)


def forward_routes(case: Case) -> list[list[Line]]:
    """Return each way to a forward pass that trains: the script's statements, from the innermost out."""
    stacks = dict.fromkeys(tuple(call.stack) for call in training_calls(case.run))
    routes = [[line for site in stack for line in _statement_at(case, site)] for stack in stacks]
    if not any(routes):
        raise NoPatch("No line of the script calls a model that is trained.")
    return [route for route in routes if route]


def _statement_at(case: Case, site: Site) -> Iterator[Line]:
    for source in case.files.sources([site.file]):
        for call in source.calls_at(site.line)[-1:]:
            yield source, source.statement_of(call)


def unrun_forwards(
    case: Case, source: Source, backward: cst.Call, forwards: Sequence[cst.BaseStatement]
) -> list[cst.BaseStatement]:
    """Return the statements that call the same model in another branch of an `if`, and that the run did not reach."""
    found = []
    for forward in forwards:
        models = {source.code(call.func) for call in walk(forward, cst.Call) if is_model(case, call.func)}
        choices = (outer for outer in source.around_in_body(forward) if isinstance(outer, cst.If))
        for choice in (choice for choice in choices if not source.holds(choice, backward)):
            calls = (call for call in walk(choice, cst.Call) if source.code(call.func) in models)
            found += [source.statement_of(call) for call in calls]
    return [statement for statement in dict.fromkeys(found) if statement not in forwards]


def is_model(case: Case, node: cst.CSTNode) -> bool:
    info = case.seen(node)
    return info is not None and info.kind in ("module", "wrapper") and info.reduction is None


def has_batch_norm(case: Case) -> bool:
    return any(call.is_batch_norm for calls in case.module_calls for call in calls)


def is_torch_loss(case: Case, source: Source, node: cst.CSTNode) -> bool:
    """Return whether the node calls one of torch's own losses."""
    info = case.seen(node.func) if isinstance(node, cst.Call) else None
    name = info.name if info else source.imported_name(node.func) if isinstance(node, cst.Call) else ""
    is_loss = name.endswith(("Loss", "_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div"))
    return is_loss and name.startswith("torch.")


def data_parallel_constructions(case: Case) -> list[CallPlace]:
    """Return the calls that build a DataParallel, also those that did not run."""
    names = {"DataParallel"}
    for source in mentioning(case, names):
        for found in walk(source.module, cst.ClassDef):
            names |= {found.name.value for base in found.bases if last_name(base.value) in names}
        aliases = (alias for alias in walk(source.module, cst.ImportAlias) if last_name(alias.name) in names)
        names |= {alias.evaluated_alias for alias in aliases if alias.evaluated_alias}
    return [(source, call) for source in mentioning(case, names) for call in source.calls if last_name(call) in names]


def mentioning(case: Case, words: Iterable[str]) -> list[Source]:
    """Return the files that hold any of the words, which spares a walk through the others."""
    return [source for source in case.sources if any(word.encode() in source.content for word in words)]


def strategy_of(case: Case) -> Literal["single", "dp", "ddp", "fsdp"]:
    """Return the script's strategy as its text stands, which may have been ported to DDP since the run."""
    if case.ported_to:
        return case.ported_to
    kinds = {wrapper.kind for trace in case.run.processes for wrapper in trace.wrappers}
    if not {"FullyShardedDataParallel", "fully_shard"}.isdisjoint(kinds):
        return "fsdp"
    if "DistributedDataParallel" in kinds:
        return "ddp"
    return "single" if kinds.isdisjoint({"DataParallel", "data_parallel"}) else "dp"
