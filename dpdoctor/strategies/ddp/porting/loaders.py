"""Shares out the batches of the loaders that feed training. Every rank reads the others whole."""

from __future__ import annotations

import re
from collections import defaultdict

import libcst as cst

from dpdoctor.codemod.syntax import flow
from dpdoctor.codemod.syntax.source import NoPatch, Source, called, expressions_in, keyword, last_name, walk
from dpdoctor.record.basics import Site
from dpdoctor.record.porting import LoaderUse
from dpdoctor.strategies.ddp.porting.script import Script, reference
from dpdoctor.strategies.ddp.porting.steps import add_up_totals, use_own_batch_size

# These pass on the batches of their first argument.
_PASSING = {"enumerate", "tqdm", "iter", "cycle", "islice"}
_PHASE = re.compile(r"""\b(is_)?train(ing)?\b(?![_.\[(])|\bphase\b|\boptimizer(:|$| is not None)""")
# These differ between the ranks already.
_FROM_TORCHS_SEED = re.compile(r"initial_seed|get_state|info(\(\))?\.seed\b")


def share_loaders(script: Script) -> bool:
    """Return whether a loop that is shared out also validates."""
    by_site: dict[Site, list[LoaderUse]] = defaultdict(list)
    for use in script.facts.loaders:
        if use.stack:
            by_site[use.stack[0]].append(use)
    training = [use for uses in by_site.values() for use in uses if use.trains]
    if not training:
        raise NoPatch(
            "No DataLoader feeds the training, so the port cannot give each rank its share of a batch. "
            "Take the batches from a DataLoader, and try again."
        )
    validates = False
    for use in training:
        source, statement = script.at(use.stack[0])
        if not use.has_batches:
            raise NoPatch(
                f"The loader that {source.where(statement)} reads has a stream, or no batch sampler of known length, "
                "so the port cannot share out its batches."
            )
        is_shared = any(
            not other.trains and (other.fetches > 2 or not other.trained_on) for other in by_site[use.stack[0]]
        )
        validates |= _share(script, use, is_shared)
    return validates


def _share(script: Script, use: LoaderUse, is_shared: bool) -> bool:
    source, statement = script.at(use.stack[0])
    body = source.body_of(statement)
    trains_here = any(other is source and source.body_of(found) is body for other, found in script.training)
    loader = _loader_in(source, statement, use.names[0])
    if not trains_here and isinstance(loader, cst.Name) and _is_parameter(source, loader):
        # A helper such as `cycle(loader)` may be given the validation's loader too.
        assert isinstance(body, cst.FunctionDef)
        names = {name for frame in use.names[1:] for name in frame}
        callers = list(dict.fromkeys(other for other, _ in script.along(use.stack)))
        given = [(s, a.value) for s, call in flow.callers(callers, body, source) for a in call.args]
        if chosen := [(other, node) for other, node in given if reference(other, node) in names]:
            for other, node in chosen:
                script.pass_through(other, node, "shard")
            return False
    if loader is None or (is_shared and not trains_here):
        raise NoPatch(f"The port cannot tell which part of {source.where(statement)} is the loader that trains.")
    statement = _loop_over(source, statement)
    is_shared = is_shared or (trains_here and _trains_at_times(script, source, statement))
    trains = _share_while_training(script, source, statement, loader) if is_shared else None
    script.pass_through(source, loader, "shard")
    if trains_here and isinstance(statement, cst.For):
        if not is_shared:
            use_own_batch_size(script, source, statement)
        add_up_totals(script, source, statement, trains)
        script.insert(source, statement, f"{script.helper('sync_random_state')}()", after=True)
    else:
        _share_restarts(script, source, loader)
    return is_shared


def _loop_over(source: Source, statement: cst.BaseStatement) -> cst.BaseStatement:
    """Return the `for` loop that reads what the statement assigns, as after `batches = enumerate(loader)`."""
    line = statement.body[0] if isinstance(statement, cst.SimpleStatementLine) else statement
    names = {source.code(target) for target in flow.targets_of(line)}
    loops = (loop for later in source.siblings(statement)[1] for loop in walk(later, cst.For))
    return next((loop for loop in loops if names & {name.value for name in walk(loop.iter, cst.Name)}), statement)


def _trains_at_times(script: Script, source: Source, loop: cst.CSTNode) -> bool:
    """Return whether the loop's backward pass depends on its phase. The run may not have got to the other phase."""
    passes = [
        node for found in script.facts.backward_passes for other, node in script.along(found.stack) if other is source
    ]
    branches = [found for found in walk(loop, cst.If) if _PHASE.search(source.code(found.test))]
    return any(source.holds(branch, node) for branch in branches for node in passes)


def _share_restarts(script: Script, source: Source, loader: cst.CSTNode) -> None:
    """Share out each `iter(loader)` of the file, since the one for a later epoch may not have run."""
    for call in source.calls:
        if last_name(call) == "iter" and call.args and source.code(call.args[0].value) == source.code(loader):
            script.pass_through(source, call.args[0].value, "shard")


def _share_while_training(script: Script, source: Source, loop: cst.CSTNode, loader: cst.CSTNode) -> str:
    """Share out the batches of a loop that serves both phases only when it trains. Return the test for that."""
    trains = _phase_test(script, source, loop, loader) or _mode_test(script, source, loop)
    if trains is None:
        raise NoPatch(f"The loop at {source.where(loop)} both trains and validates, and the port cannot tell when.")
    if script.once("shard", loader):
        name, code = script.helper("shard"), source.code(loader)
        choice = f"{name}({code}) if {trains} else {code}"
        script.change(source, loader, choice if isinstance(source.parent(loader), cst.Arg) else f"({choice})")
    return trains


def _phase_test(script: Script, source: Source, loop: cst.CSTNode, loader: cst.CSTNode) -> str | None:
    """Return the test that all of the loop's backward passes stand under, if it is settled where the loader is read."""
    passes = [
        node
        for found in script.facts.backward_passes
        for other, node in script.along(found.stack)
        if other is source and source.holds(loop, node)
    ]
    function = source.body_of(loop)
    for branch in walk(loop, cst.If) if passes else ():
        test = branch.test
        # An attribute or a global may be changed by any code that the loop calls.
        if any(isinstance(part, cst.Call | cst.Attribute | cst.Subscript) for part in expressions_in(test)):
            continue
        names = [name for name in walk(test, cst.Name) if name.value not in ("None", "True", "False")]
        stores = [found for name in names for found in source.mentions(name) if source.is_stored(found)]
        is_settled = all(source.start(s) < source.start(loader) and not source.holds(loop, s) for s in stores)
        if not (names and is_settled) or (function is not source.module and any(map(source.is_global, names))):
            continue
        code = source.code(test)
        if all(source.holds(branch.body, node) for node in passes) and _PHASE.search(f"{code}:"):
            return f"({code})" if isinstance(test, cst.IfExp) else code
    return None


def _mode_test(script: Script, source: Source, loop: cst.CSTNode) -> str | None:
    """Return the test of the model's mode, if the script sets that for each phase, and before the loop."""
    sites = [site for wrapper in script.facts.wrappers for stack in wrapper.calls for site in stack]
    calls = [call for site in sites for other, call in script.calls_at(site) if other is source]
    models = [called(call) for call in calls if source.holds(loop, call)]
    known = {name for found in script.facts.backward_passes for name in found.modules}
    model = next((source.code(node) for node in models if reference(source, node) in known), None)
    modes = [call for _, call in script.calls("train|eval") if isinstance(call.func, cst.Attribute)]
    names = {name.rpartition(".")[2] for name in known}
    is_ever_off = any(
        not call.args if last_name(call) == "eval" else call.args and last_name(call.func.children[0]) in names
        for call in modes
    )
    is_set_in_loop = any(last_name(call) in ("train", "eval") for call in walk(loop, cst.Call))
    if not is_ever_off or is_set_in_loop or any(wrapper.trained_in_eval_mode for wrapper in script.facts.wrappers):
        return None
    return model and f"{model}.training"


def seed_workers_apart(script: Script) -> None:
    """Add the rank to each seed that is made from a worker's id, or all ranks would augment their samples alike."""
    hooks = [
        given.value
        for source in script.sources_with("worker_init_fn")
        for call in source.calls
        if (given := keyword(call, "worker_init_fn"))
    ]
    partials = [hook.args[0].value for hook in hooks if isinstance(hook, cst.Call) and last_name(hook) == "partial"]
    names = {last_name(hook) for hook in hooks + partials}
    for source, call in script.calls("seed|manual_seed") if hooks or script.calls("get_worker_info") else ():
        body = source.body_of(call)
        code = source.code(body)
        is_hook = body in hooks or (isinstance(body, cst.FunctionDef) and body.name.value in names)
        if not call.args or call.args[0].star or body is source.module or _FROM_TORCHS_SEED.search(code):
            continue
        seed = call.args[0].value
        is_by_id = "get_worker_info" in code and re.search(r"\.id\b|worker", source.code(seed))
        if is_by_id or (is_hook and source.code(seed) != "None"):
            script.pass_through(source, seed, "own_seed")


def _is_parameter(source: Source, name: cst.Name) -> bool:
    return any(isinstance(source.parent(found), cst.Param) for found in source.mentions(name))


def _loader_in(source: Source, statement: cst.CSTNode, names: list[str]) -> cst.CSTNode | None:
    """Return the expression whose value is the loader, in the statement or in what its variables were made from."""
    parts: list[cst.CSTNode] = [statement.iter if isinstance(statement, cst.For) else statement]
    containers = {name.rpartition("[")[0] for name in names if name.endswith("]")}
    for part in parts:
        for node in expressions_in(part):
            is_item = isinstance(node, cst.Subscript) and reference(source, node.value) in containers
            is_read = not isinstance(source.parent(node), cst.Attribute) and last_name(_call_of(source, node)) != "len"
            if (is_item or reference(source, node) in names) and is_read and not source.is_stored(node):
                return node
        inner = part
        while isinstance(inner, cst.Call) and last_name(inner) in _PASSING and inner.args:
            inner = inner.args[0].value
        if isinstance(inner, cst.Call) and not names:
            return inner
        for name in walk(part, cst.Name) if len(parts) < 8 else ():
            stores = (
                [found for found in source.mentions(name) if source.is_stored(found)]
                if name in source.variables
                else []
            )
            values = (source.parent(source.parent(store)) for store in stores)
            for value in values:
                if isinstance(value, cst.Assign) and flow.targets_of(value):
                    parts += [value.value] * (value.value not in parts)
                elif isinstance(value, cst.WithItem):
                    parts += [value.item] * (value.item not in parts)
    return None


def _call_of(source: Source, node: cst.CSTNode) -> cst.CSTNode:
    parent = source.parent(node)
    return source.parent(parent) if isinstance(parent, cst.Arg) else parent
