"""The whole batch is copied to one GPU before it is split."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from dpdoctor.analysis.advice.names import wrapper_call, wrapper_name
from dpdoctor.analysis.advice.statements import assigned, calls_in, is_move, names_read, statement_at, without_moves
from dpdoctor.analysis.batch import shares
from dpdoctor.analysis.usage import Usage, under_trainer
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.dp.memory.inputs import inputs_from_host, preparation, uploaded_inputs
from dpdoctor.units import format_shape, format_size

_FOR_TRAINER = """\
class HostInputsTrainer(Trainer):
    def get_train_dataloader(self):
        loader = super().get_train_dataloader()
        loader.device = None
        return loader

    def _prepare_inputs(self, inputs):
        return inputs if self.model.training else super()._prepare_inputs(inputs)"""


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    blocks = evidence.timeline.blocks
    for usage in evidence.usages:
        inputs = [
            (tensor, Site(str(blocks.at[label, "file"]), int(str(blocks.at[label, "line"]))))
            for tensor, label in uploaded_inputs(blocks, usage, usage.typical)
        ]
        inputs = [(tensor, site) for tensor, site in inputs if not _read_by_loss(evidence.run, usage, tensor.path)]
        if not evidence.could_matter(sum(tensor.bytes for tensor, _ in inputs), usage):
            continue
        cure = inputs_from_host(usage, {site for _, site in inputs})
        severity = evidence.memory_severity(evidence.timeline.saving(cure))
        if severity is None:
            continue
        tensor, site = max(inputs, key=lambda found: found[0].bytes)
        home = tensor.device or 0
        message = (
            f"The whole batch ({format_shape(tensor.shape.sizes)}, {format_size(tensor.bytes)}) is put on "
            f"{evidence.gpu(usage, home)} and split from there. That GPU works on "
            f"{format_size(tensor.bytes * shares(tensor).get(home, 0))} of it and holds all of it. "
            "Given a host tensor, the wrapper copies each chunk straight to its GPU."
        )
        early = blocks[preparation(blocks, usage, usage.typical) & blocks["uploaded"]]
        early = early[early["size"] >= tensor.bytes / 8]
        sites = sorted({site for _, site in inputs} | set(map(Site, early["file"], early["line"])))
        fix = "\n".join(_fix(evidence.run, usage, site) for site in sites)
        yield Diagnosis(severity, site, message, _FOR_TRAINER if under_trainer(usage.trace) else fix, cure, usage=usage)


def _argument(run: Run, usage: Usage, path: str) -> ast.expr | None:
    call = wrapper_call(run, usage)
    if call is None:
        return None
    given = {f"args[{place}]": argument for place, argument in enumerate(call.args)}
    given |= {f"kwargs[{keyword.arg!r}]": keyword.value for keyword in call.keywords}
    return given.get(path)


def _read_by_loss(run: Run, usage: Usage, path: str) -> bool:
    """An autoencoder's loss needs the batch on that GPU anyway, even when its graph does not keep it."""
    argument = _argument(run, usage, path)
    if not isinstance(argument, ast.Name):
        return False
    call = usage.typical
    sites = {block.site for block in usage.trace.blocks if block.call == call.id and block.phase == "loss"}
    for site in sites:
        nodes = list(ast.walk(statement_at(run, site) or ast.Pass()))
        sizes = {id(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr in ("size", "shape")}
        reads = sum(isinstance(node, ast.Name) and node.id == argument.id and id(node) not in sizes for node in nodes)
        # On the wrapper's own line, one of the reads is the wrapper's.
        if reads > (1 if site == call.site else 0):
            return True
    return False


def _fix(run: Run, usage: Usage, site: Site) -> str:
    statement, call = statement_at(run, site), wrapper_call(run, usage)
    moves = [each.func.value for each in calls_in(statement) if is_move(each) and isinstance(each.func, ast.Attribute)]
    placed = [found for found in calls_in(statement) if any(word.arg == "device" for word in found.keywords)]
    if statement is not None and len(placed) == 1 and not moves:
        placed[0].keywords = [word for word in placed[0].keywords if word.arg != "device"]
        return f"# line {site.line}\n{ast.unparse(statement)}"
    if statement is None or not moves:
        return f"# line {site.line}: leave the batch on the host, and pass it to {wrapper_name(run, usage)} as it is"
    only = None
    if len(moves) > 1:
        # Labels moved on the same line are still needed on the GPU.
        only = _moved_for(call, statement, moves) if call else set()
    cured = without_moves(statement, only)
    if ast.dump(cured) == ast.dump(statement):
        return f"# line {site.line}: leave the model's inputs on the host"
    if isinstance(cured, ast.Assign) and assigned(cured) == ast.unparse(cured.value):
        return f"# line {site.line}: delete `{ast.unparse(statement)}`"
    return f"# line {site.line}\n{ast.unparse(cured)}"


def _moved_for(call: ast.Call, statement: ast.stmt, moves: list[ast.expr]) -> set[str]:
    passed = {ast.unparse(without_moves(part)) for part in (*call.args, *(k.value for k in call.keywords))}
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            pairs = zip(targets, values, strict=False)
            passed |= {ast.unparse(without_moves(value)) for name, value in pairs if ast.unparse(name) in passed}
    # The call may take a view of what was moved, as in `model(frames.flatten(0, 1))`.
    return {ast.unparse(move) for move in moves} & (passed | names_read(call))


RULE = Rule("input-on-gpu0", "memory", check)
