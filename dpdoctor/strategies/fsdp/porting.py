"""Writes a DataParallel script's port to FSDP2: the port to DDP, with other helpers for wrapping and saving."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from importlib import resources

import libcst as cst

from dpdoctor.codemod.syntax.editing import Edit
from dpdoctor.codemod.syntax.source import NoPatch, Source, last_name, walk
from dpdoctor.strategies.ddp.porting.port import Port, port_of
from dpdoctor.strategies.ddp.porting.script import Script, Study
from dpdoctor.strategies.ddp.porting.wrappers import Wrapping

# These update each element by itself, and so work on shards.
_OPTIMIZERS = ("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "NAdam", "RAdam", "RMSprop")
_SAFE_METHODS = {
    "train", "eval", "zero_grad", "cuda", "to", "parameters", "named_parameters", "state_dict", "load_state_dict",
    "module", "modules", "named_modules", "children", "named_children",
}  # fmt: skip
# What a statement may do with parameters that are shards.
_SAFE_USES = re.compile(r"optim|\b(SGD|Adam\w*|RMSprop)\(|['\"]params['\"]|numel|nelement|\bnext\(")
_OTHER_WRITERS = r"save_pretrained|save_file|save_model|export|trace|script|AveragedModel|summary|watch"


def fsdp_port_of(study: Study, patched: Mapping[str, bytes], attempt: int = 0) -> Port:
    """Return the port, or raise NoPatch if the script needs whole weights anywhere but in a forward pass."""
    script = Script(study, {**study.patched, **patched})
    for reason in _obstacles(study, script):
        raise NoPatch(reason)
    helpers = (resources.files(__package__) / "fsdp_utils.py.in").read_text()
    wrapping = Wrapping(
        shards_optimizer=True, optimizer_helper="sharded_optimizer", helpers=helpers, saves_together=True
    )
    port = port_of(study, wrapping, patched, attempt)
    if any(b"LazyDDP" in content for content in port.changes.values()):
        raise NoPatch("The script subclasses its wrapper, or may change parameters after they are sharded.")
    changes = {path: _left_on_the_host(path, content, script.module) for path, content in port.changes.items()}
    return dataclasses.replace(port, changes=changes)


def _obstacles(study: Study, script: Script) -> Iterator[str]:
    facts = study.facts
    if len(facts.wrappers) != 1:
        yield "FSDP2 is written only for a script that wraps one model."
    if facts.wrappers[0].has_unused_parameters:
        yield "Some parameters get no gradient, and under FSDP ranks that leave out different ones hang."
    if any(found.unwrapped != [] for found in facts.backward_passes):
        yield "Some trained parameters are outside the wrapper."
    for optimizer in (optimizer for trace in study.run.processes for optimizer in trace.optimizers):
        if optimizer.type not in _OPTIMIZERS:
            yield f"{optimizer.type} is not known to work on shards."
    wrapping = list(script.along(facts.wrappers[0].stack))
    names = {"module"}
    for _, statement in wrapping[:2]:
        names |= {last_name(target.target) for target in walk(statement, cst.AssignTarget)}
        built = (call for call in walk(statement, cst.Call) if "DataParallel" in last_name(call) and call.args)
        names |= {last_name(_unmoved(call.args[0].value)) for call in built}
    for source in script.sources_with(rf"parameters\(|state_dict\(|\b({'|'.join(map(re.escape, names))})\b"):
        nodes: list[cst.Call | cst.Attribute] = [*source.calls, *source.attributes]
        for node in nodes:
            if (why := _needs_whole_weights(source, node, names)) and _may_run_later(script, wrapping, source, node):
                yield f"{source.where(node)} {why}, and under FSDP each rank has only its shards."


def _needs_whole_weights(source: Source, node: cst.Call | cst.Attribute, models: set[str]) -> str | None:
    """Return what the node does with the model that shards do not allow, in words that follow its place."""
    name, parent = last_name(node), source.parent(node)
    if isinstance(node, cst.Attribute):
        is_weight = name in ("weight", "bias") and not models.isdisjoint(_owners(node))
        return "reads a layer's weights" if is_weight else None
    given = [element.value for arg in node.args for element in getattr(arg.value, "elements", [arg])]
    takes_model = any(isinstance(each, cst.Name | cst.Attribute) and last_name(each) in models for each in given)
    if takes_model and re.fullmatch(rf"deepcopy|save|dump|{_OTHER_WRITERS}", name):
        return f"passes the model to {name}"
    if name == "state_dict" and isinstance(parent, cst.Subscript | cst.Attribute | cst.For | cst.CompFor):
        return "reads the entries of a state dict"
    if name in ("save_file", "dump") and "state_dict" in source.code(node):
        return f"saves a state dict with {name}"
    if name in ("parameters", "named_parameters"):
        statement = source.statement_of(node)
        is_clip = isinstance(statement, cst.SimpleStatementLine) and isinstance(statement.body[0], cst.Expr)
        if not (_SAFE_USES.search(source.code(statement)) or (is_clip and "clip_grad_norm" in source.code(statement))):
            return "uses the parameters themselves"
    is_part = not models.isdisjoint(_owners(node.func))
    if is_part and name not in {*_SAFE_METHODS, *models} and not source.imported_name(node.func):
        return f"calls the model's {name} outside its forward pass"
    return None


def _owners(node: cst.BaseExpression) -> Iterator[str]:
    """Yield `b` and `a` for `a.b[0].c`."""
    while isinstance(node, cst.Attribute | cst.Subscript):
        node = node.value
        if isinstance(node, cst.Name | cst.Attribute):
            yield last_name(node)


def _may_run_later(
    script: Script, wrapping: list[tuple[Source, cst.BaseStatement]], source: Source, node: cst.CSTNode
) -> bool:
    """Return False for code above the wrapping, in a module's own class, or in a function that nothing names."""
    body = source.body_of(node)
    for other, statement in wrapping:
        if other is source and source.body_of(statement) is body:
            return source.start(node) > (source.lines(statement)[-1] + 1, -1)
    owner = next((found for found in source.around(node) if isinstance(found, cst.ClassDef)), None)
    if owner is not None:
        return not any(found.name.value == "forward" for found in walk(owner, cst.FunctionDef))
    if isinstance(body, cst.FunctionDef):
        return bool(script.sources_with(rf"(?<!def )\b{body.name.value}\b"))
    return True


def _unmoved(node: cst.BaseExpression) -> cst.BaseExpression:
    """Return `model` for `model.cuda()` and `model.to(device)`, and any other expression as it is."""
    match node:
        case cst.Call(func=cst.Attribute(value=model, attr=cst.Name("cuda"))):
            return model
        case cst.Call(func=cst.Attribute(value=model, attr=cst.Name("to")), args=[cst.Arg(value=place)]):
            return model if re.search("device|cuda", cst.Module([]).code_for_node(place)) else node
    return node


def _left_on_the_host(path: str, content: bytes, helpers: str) -> bytes:
    """Return the file without a move of the whole model to the GPU just before it is sharded."""
    if f"{helpers}.wrap(".encode() not in content:
        return content
    edit = Edit(source := Source(path, path, content))
    for call in (call for call in source.calls if source.code(call.func) == f"{helpers}.wrap" and call.args):
        model = call.args[0].value
        edit.replace(model, _unmoved(model))
        match source.siblings(source.statement_of(call))[0]:
            case [*_, cst.SimpleStatementLine(body=[cst.Assign(targets=[target], value=value)])]:
                if source.code(target.target) == source.code(model):
                    edit.replace(value, _unmoved(value))
    return edit.result()[path]
