"""Puts DDP in DataParallel's place, and shards the optimizer's state where that is asked for."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import libcst as cst

from dpdoctor.codemod.syntax.editing import with_keyword
from dpdoctor.codemod.syntax.source import NoPatch, Source, last_name, root_of, walk
from dpdoctor.strategies.ddp.conversion import tolerant_options
from dpdoctor.strategies.ddp.porting.decisions import Decisions
from dpdoctor.strategies.ddp.porting.script import Script, Statement

_OWN_SPLITTING = {"scatter", "gather", "replicate", "parallel_apply"}
_TRAINED_AND_UNMOVED = '''
def trained_parameters(module):
    """Return the nodes that DDP's hooks are on. A parameter gets a new one when it is cast, or moved and moved back."""
    with torch.inference_mode(False), torch.enable_grad():
        return tuple(p.view_as(p).grad_fn.next_functions[0][0] for p in module.parameters() if p.requires_grad)
'''


@dataclass(frozen=True)
class Wrapping:
    """How a port wraps the model and the optimizer."""

    # More arguments for the helper `wrap`, as code.
    options: dict[str, str] = field(default_factory=dict)
    shards_optimizer: bool = False
    # The helper that each optimizer then passes through.
    optimizer_helper: str = "zero"
    # Python text. Its definitions replace the helpers of their names, such as `wrap` and `save`.
    helpers: str = ""
    # Those helpers communicate when they save, so every rank must get to each `torch.save`.
    saves_together: bool = False


DDP = Wrapping()
ZERO = Wrapping(shards_optimizer=True)


def wrap_in_ddp(script: Script, decisions: Decisions, wrapping: Wrapping) -> None:
    uses = script.facts.wrappers
    unused, syncs_buffers = tolerant_options(script.study.run.processes[0].torch or "")
    options = {unused: "True"} if any(use.has_unused_parameters for use in uses) else {}
    options |= {syncs_buffers: "False"} if any(use.reuses_buffers for use in uses) else {}
    options |= wrapping.options
    mentions = [(source, node) for source in script.sources_with("DataParallel") for node in _mentions(source)]
    bases = {source.parent(source.parent(node)): source for source, node in mentions}
    subclasses = {found.name.value: found for found in bases if isinstance(found, cst.ClassDef)}
    moves = moves_to_host(script)
    for source, move in moves:
        # Wrapping again takes all ranks.
        decisions.keep_together(source, move)
    if moves:
        script.helper_texts.append(_TRAINED_AND_UNMOVED)
    is_lazy = bool(subclasses or moves) or any(use.changes for use in uses) or _may_change_parameters(script)
    built = [(s, call) for s, node in mentions if isinstance(call := s.parent(node), cst.Call) and call.func is node]
    own = [found for name in subclasses for found in script.calls(name)]
    for use in uses:
        if not any(found in built + own for site in use.stack[:2] for found in script.calls_at(site)):
            where = next((source.where(statement) for source, statement in script.along(use.stack)), "A library")
            raise NoPatch(f"{where} builds a DataParallel without naming it, so the port cannot replace it.")
    for source, call in built:
        name = cst.parse_expression(script.helper("LazyDDP" if is_lazy else "wrap"))
        script.change(source, call, lambda new, name=name: new.with_changes(func=name))  # type: ignore[misc]
    for source, call in built + own:
        script.change(source, call, lambda new: _with_options(new, options))
    for source, node in mentions:
        _follow_mention(script, source, node, is_lazy)
    if not is_lazy:
        script.helper_texts.append("WRAPPERS = (nn.DataParallel, DistributedDataParallel)")
    if found := script.calls("data_parallel"):
        script.doubts.append(f"{found[0][0].where(found[0][1])} calls data_parallel(), which the port leaves as it is.")


def _mentions(source: Source) -> list[cst.BaseExpression]:
    nodes: list[cst.BaseExpression] = [*source.variables, *source.attributes]
    aliases = {"DataParallel", *re.findall(r"DataParallel as (\w+)", source.module.code)}
    named = (node for node in nodes if last_name(node) in aliases and not source.is_stored(node))
    return [
        node
        for node in named
        if not any(isinstance(found, cst.Import | cst.ImportFrom) for found in source.around(node))
        and (
            re.fullmatch(r"torch\..*\.DataParallel", source.imported_name(node)) or ".DataParallel" in source.code(node)
        )
    ]


def _with_options(call: cst.Call, options: dict[str, str]) -> cst.Call:
    for name, code in options.items():
        call = with_keyword(call, name, code)
    return call


def _follow_mention(script: Script, source: Source, node: cst.BaseExpression, is_lazy: bool) -> None:
    """Make a test for DataParallel hold for its replacement, and a subclass inherit from that."""
    parent = source.parent(node)
    outer = source.parent(parent)
    if isinstance(outer, cst.ClassDef):
        if methods := _OWN_SPLITTING.intersection(found.name.value for found in walk(outer, cst.FunctionDef)):
            if any(call in [c for _, c in script.calls_at(site)] for _, call in script.calls(outer.name.value)
                   for use in script.facts.wrappers for site in use.stack[:2]):  # fmt: skip
                raise NoPatch(f"{outer.name.value} has a `{min(methods)}` of its own, for which DDP has no place.")
        else:
            script.change(source, node, script.helper("LazyDDP"))
    elif isinstance(parent, cst.Arg) and last_name(outer) == "isinstance":
        script.change(source, node, script.helper("WRAPPERS"))
    elif isinstance(parent, cst.Element) and (is_lazy or "Distributed" not in source.code(outer)):
        starred = cst.parse_expression(script.helper("WRAPPERS"))
        script.change(source, parent, lambda new: cst.StarredElement(starred, new.comma))
    elif isinstance(parent, cst.ComparisonTarget):
        is_equal = isinstance(parent.operator, cst.Is | cst.Equal)
        wrappers = cst.parse_expression(script.helper("WRAPPERS"))
        script.change(source, parent, lambda _: cst.ComparisonTarget(cst.In() if is_equal else cst.NotIn(), wrappers))


def _wrapping_lines(script: Script) -> list[Statement]:
    return [place for use in script.facts.wrappers for place in script.along(use.stack)]


def _follows_wrapping(script: Script, source: Source, node: cst.CSTNode) -> bool:
    body = source.body_of(node)
    if near := [found for other, found in _wrapping_lines(script) if other is source and source.body_of(found) is body]:
        return source.start(node) > min(map(source.start, near))
    return not isinstance(body, cst.FunctionDef) or body.name.value != "__init__"


def _wrapper_names(script: Script) -> set[str]:
    lines = (statement for _, statement in _wrapping_lines(script) if isinstance(statement, cst.SimpleStatementLine))
    return {last_name(target.target) for line in lines for target in walk(line, cst.AssignTarget)}


def moves_to_host(script: Script) -> list[tuple[Source, cst.Call]]:
    """Return the calls, which need not have run, that may move wrapped parameters to the CPU, as for a checkpoint."""
    modules = {name.rpartition(".")[2] for found in script.facts.backward_passes for name in found.modules}
    modules |= _wrapper_names(script)
    moves = []
    for source, call in script.calls("cpu|to"):
        if not isinstance(call.func, cst.Attribute) or root_of(owner := call.func.value) is None:
            continue
        if last_name(call) == "to" and not any("cpu" in source.code(arg) for arg in call.args):
            continue
        # Only a module is moved by a call whose result is dropped.
        is_moved_in_place = any(
            isinstance(line.value, cst.Call)
            and re.fullmatch(rf"{re.escape(source.code(owner))}\.(cpu|cuda|to)", source.code(line.value.func))
            for line in walk(source.body_of(call), cst.Expr)
        )
        is_module = last_name(owner) in modules or last_name(source.parent(call)) == "state_dict" or is_moved_in_place
        if is_module and _follows_wrapping(script, source, call):
            moves.append((source, call))
    return moves


def _may_change_parameters(script: Script) -> bool:
    """Return whether some line, which need not have run, casts, freezes or replaces parameters after the wrapping."""
    wrapped = _wrapper_names(script)
    for source in script.sources_with(r"requires_grad|\.(half|bfloat16|double)\(|\.module\.\w+ *="):
        for node in source.attributes:
            name, owner = node.attr.value, last_name(node.value)
            loops = (found for found in source.around_in_body(node) if isinstance(found, cst.For))
            in_loop = name.startswith("requires_grad") and any("param" in source.code(loop.iter) for loop in loops)
            freezes = (in_loop and source.is_stored(node)) or (
                name == "requires_grad_" and (in_loop or "." in source.code(node.value) or owner in wrapped)
            )
            casts = name in ("half", "bfloat16", "double") and owner in wrapped
            replaces = owner == "module" and source.is_stored(node)
            if (freezes or casts or replaces) and _follows_wrapping(script, source, node):
                return True
    return False


def shard_optimizers(script: Script, decisions: Decisions, helper: str) -> None:
    if script.facts.optimizer_on_host:
        raise NoPatch("ZeRO needs the parameters on the GPU when the optimizer is built. Move the model there first.")
    sites = [found.site for trace in script.study.run.processes for found in trace.optimizers if found.site]
    built = [
        (source, call)
        for source in script.sources_with("optim")
        for call in source.calls
        if re.fullmatch(r"torch\.optim\.(?!lr_sched|swa_utils)(\w+\.)?[A-Z]\w+", source.imported_name(call.func))
    ]
    if missing := next((site for site in sites if not set(script.calls_at(site)) & set(built)), None):
        raise NoPatch(f"ZeRO is written only for torch's own optimizers, and {missing.file}:{missing.line} names none.")
    for source, call in built:
        script.pass_through(source, call, helper)
    for source, call in script.calls("state_dict"):
        if "opt" in source.code(call.func).lower():
            decisions.keep_together(source, call)
