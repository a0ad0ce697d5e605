"""`torch.compile`, in place, so that state dicts keep their keys."""

from __future__ import annotations

from dataclasses import dataclass

import libcst as cst

from dpdoctor.analysis.timeline import Change
from dpdoctor.changes import estimates
from dpdoctor.changes.base import SourceChange
from dpdoctor.changes.statements import set_up_place
from dpdoctor.changes.training import forward_routes, is_model, loop_owner, strategy_of
from dpdoctor.codemod.arguments import set_arguments, settings_call
from dpdoctor.codemod.base import Case, Patch
from dpdoctor.codemod.syntax.editing import Edits
from dpdoctor.codemod.syntax.source import Loop, NoPatch, Source, last_name, root_of, walk


@dataclass(frozen=True)
class Compile(SourceChange):
    @property
    def name(self) -> str:
        return "compile"

    def patch(self, case: Case) -> Patch:
        if strategy_of(case) == "dp":
            raise NoPatch("DataParallel builds its replicas anew for each call, so they cannot be compiled.")
        if any(gpu.capability < (7, 0) for trace in case.run.processes for gpu in trace.gpus):
            raise NoPatch("Triton does not run on these GPUs.")
        if any(guess.kind in ("compile", "plan") for trace in case.run.processes for guess in trace.guesses):
            raise NoPatch("The script already compiles.")
        edits = Edits()
        if loop_owner(case) == "trainer":
            source, call = settings_call(case.sources, "trainer")
            set_arguments(edits[source], call, torch_compile="True")
        else:
            for source, model in _models(case):
                _compile(edits, source, model)
        return Patch("The model is compiled.", edits.result())

    def effect(self, case: Case) -> str:
        return "Fused kernels round differently, and dropout draws other masks. The first steps wait for the compiler."

    def estimate(self, case: Case) -> Change:
        return estimates.compiled(case.run)


def _models(case: Case) -> list[tuple[Source, cst.BaseExpression]]:
    """Return one mention of each module that a training line calls."""
    found: dict[tuple[Source, str], cst.BaseExpression] = {}
    routes = forward_routes(case)
    for source, statement in (route[0] for route in routes):
        for call in walk(statement, cst.Call):
            if (info := case.seen(call.func)) and info.short_name == "OptimizedModule":
                raise NoPatch("The script already compiles.")
            if is_model(case, call.func) and root_of(call.func) is not None and last_name(call) != "self":
                found.setdefault((source, source.code(call.func)), call.func)
    if not found:
        raise NoPatch(f"{routes[0][0][0].where(routes[0][0][1])} does not call a module by its name.")
    return [(source, model) for (source, _), model in found.items()]


def _compile(edits: Edits, source: Source, model: cst.BaseExpression) -> None:
    line = cst.parse_statement(f"{source.code(model)}.compile()")
    loops = [outer for outer in source.around_in_body(model) if isinstance(outer, Loop)]
    # A function that is given the model compiles it in every epoch, which finds the compiled code again.
    place = set_up_place(source, model) or ((loops[-1], False) if loops else None)
    if place is None:
        raise NoPatch(f"The module called at {source.where(model)} is made elsewhere, and no loop is around the call.")
    (edits[source].insert_after if place[1] else edits[source].insert_before)(place[0], line)
