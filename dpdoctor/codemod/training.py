"""Finds the parts of a training loop in the source, and the code that can touch its gradients."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import libcst as cst

from dpdoctor.codemod.base import Case
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.doubts import only_reports
from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.flow import Place
from dpdoctor.codemod.syntax.source import Loop, NoPatch, Source, expressions_in, key_of, last_name, root_of, walk
from dpdoctor.record.basics import Site

# They have "grad" in their names, and neither read nor write a gradient.
_MODES = {"no_grad", "enable_grad", "set_grad_enabled", "is_grad_enabled", "requires_grad_", "zero_grad", "GradScaler"}
_MODEL_METHODS = ("forward", "__call__", "training_step", "compute_loss")
# Their models choose layers by settings and by chance, in code that is not read.
_MODEL_LIBRARIES = {"transformers", "timm", "diffusers", "peft", "fairseq", "torchaudio", "monai", "mmengine"}
_MAKE_NO_MODEL = ("Trainer", "Arguments", "Tokenizer", "Collator", "Callback", "seed", "schedule", ".data.")


def call_at(case: Case, site: Site | None, *names: str) -> tuple[Source, cst.Call]:
    """Return the call of one of these names at the site. Raise NoPatch if a library makes it."""
    if site is None:
        raise NoPatch(f"It is a library that calls {names[0]}, not the script.")
    source = case.files.source(site.file)
    calls = [call for call in source.calls_at(site.line) if _full_name(source, call).rpartition(".")[2] in names]
    if len(calls) != 1:
        how = "more than once" if calls else "through other code"
        raise NoPatch(f"{site.file}:{site.line} calls {names[0]} {how}.")
    return source, calls[0]


def _full_name(source: Source, call: cst.Call) -> str:
    return source.imported_name(call.func) or last_name(call)


def from_forward_pass(case: Case, source: Source, statement: cst.CSTNode) -> Sequence[cst.BaseStatement]:
    """Return the statements of its block from the first that ran a model, up to the one before it."""
    sites = {site for trace in case.run.processes for call in trace.all_calls for site in call.stack}
    lines = {site.line for site in sites if source in case.files.sources([site.file])}
    earlier = source.siblings(statement)[0]
    runs = (place for place, found in enumerate(earlier) if not lines.isdisjoint(source.lines(found)))
    return earlier[next(runs, len(earlier)) :]


def gradient_uses(code: Iterable[Place]) -> Iterator[Place]:
    """Yield where the code reads, makes, changes or applies gradients, going by names."""
    for source, node in code:
        for part in expressions_in(node):
            name = last_name(part)
            if isinstance(part, cst.Call):
                is_use = ("grad" in name.lower() and name not in _MODES) or "backward" in name or name == "unscale_"
                yield from [(source, part)] * (is_use or is_optimizer_step(source, part))
            elif isinstance(part, cst.Attribute) and name == "grad":
                yield source, part


def is_optimizer_step(source: Source, call: cst.Call) -> bool:
    """Return whether it is a call of `step` on anything but a scheduler."""
    return last_name(call) == "step" and "sched" not in source.code(call.func).lower()


def jumps(source: Source, statements: Iterable[cst.CSTNode]) -> Iterator[cst.CSTNode]:
    """Yield what can leave these statements before their end, other than an error."""
    for statement in statements:
        yield from (found for kind in (cst.Return, cst.Yield, cst.Await) for found in walk(statement, kind))
        for jump in (*walk(statement, cst.Continue), *walk(statement, cst.Break)):
            loop = next(outer for outer in source.around(jump) if isinstance(outer, Loop))
            yield from [jump] * (not source.holds(statement, loop))


def rebinding(source: Source, code: cst.CSTNode, statements: Sequence[cst.CSTNode]) -> cst.CSTNode | None:
    """Return a place among the statements that sets a variable or an attribute which the code reads."""
    variables = set(source.variables)
    references = (part for part in expressions_in(code) if root_of(part) in variables)
    stores = (store for reference in references for store in flow.stores_to(source, reference))
    return next((store for store in stores if any(source.holds(outer, store) for outer in statements)), None)


def model_methods(case: Case) -> list[Place]:
    """Return the functions that run when a module is called, or when a framework asks for a loss."""
    return [
        (source, found) for source in case.sources for found in source.functions if found.name.value in _MODEL_METHODS
    ]


def skipped_parameters(case: Case, statements: list[Place], coverage: Coverage) -> Iterator[str]:
    """Yield the ways in which a later step can leave a parameter without a gradient.

    `statements` lead from the forward pass to the backward pass, where the script has those itself.
    """
    why = "so a later step may leave a parameter without a gradient."
    code = [*statements, *(place for place in model_methods(case) if coverage.was_called(place[1]))]
    code += [callee for place in code for callee in coverage.callees(*place)]
    for source, node in dict.fromkeys(code):
        # A data set's transforms have a `__call__` too, and nothing trains through them.
        if (
            isinstance(node, cst.FunctionDef)
            and node.name.value == "__call__"
            and not _ran_beneath(coverage, code, node)
        ):
            continue
        for choice in _choices(source, node):
            yield f"{source.where(choice)} chooses what is computed, {why}"
    for source in case.sources:
        for call in source.calls:
            name = source.imported_name(call.func)
            if name.partition(".")[0] in _MODEL_LIBRARIES and not any(word in name for word in _MAKE_NO_MODEL):
                yield f"{source.where(call)} uses a library whose models can skip layers, {why}"
        freezes: list[cst.CSTNode] = [call for call in source.calls if "freeze" in last_name(call)]
        freezes += [node for node in source.attributes if node.attr.value == "requires_grad_"]
        freezes += [node for node in source.attributes if node.attr.value == "requires_grad" and source.is_stored(node)]
        yield from (
            f"{source.where(node)} can freeze parameters, {why}" for node in freezes if not coverage.ran(source, node)
        )


def _ran_beneath(coverage: Coverage, code: list[Place], function: cst.CSTNode) -> bool:
    return any(callee is function for place in code for _, callee in coverage.callees(*place))


def _choices(source: Source, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Yield the branches that do more than print or raise, and the calls of something that a key picks."""
    for part in walk(node, cst.CSTNode):  # type: ignore[type-abstract]
        if isinstance(part, cst.If):
            lines = [*walk(part, cst.SimpleStatementLine), *walk(part, cst.SimpleStatementSuite)]
            yield from [part] * (not all(only_reports(source, line) for line in lines))
        elif isinstance(part, cst.IfExp | cst.While | cst.Match | cst.Try | cst.CompIf):
            yield part
        elif isinstance(part, cst.Subscript) and key_of(part) is None:
            # A module, or a part of a list of them, that is not the same in every step.
            use = source.parent(part)
            is_run = part in (getattr(use, "func", None), getattr(use, "iter", None))
            yield from [part] * (is_run or last_name(getattr(part.value, "value", part)) == "self")
        elif isinstance(part, cst.Call) and last_name(part) in ("getattr", "choice", "sample", "set_grad_enabled"):
            yield part
