"""The whole batch is copied to one GPU before it is split."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections import Counter
from collections.abc import Iterator

from dpdoctor.analysis.batch import shares
from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.usage import Usage, under_trainer
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.ddp.port import port_code
from dpdoctor.strategies.dp.memory.inputs import inputs_from_host, preparation, uploaded_inputs
from dpdoctor.units import format_shape, format_size

_MODULE = re.compile(r"(self\.)?\w+(\[.*\])?(\.forward)?")

EXAMPLE = """\
outputs = model(inputs)
loss = criterion(outputs, targets.cuda())"""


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
        what_if = inputs_from_host(usage, {site for _, site in inputs})
        severity = evidence.memory_severity(evidence.timeline.saving(what_if))
        if severity is None:
            continue
        tensor, site = max(inputs, key=lambda found: found[0].bytes)
        device = tensor.device or 0
        message = (
            f"The whole batch ({format_shape(tensor.shape.sizes)}, {format_size(tensor.bytes)}) is put on "
            f"{evidence.gpu(usage, device)} and split from there. That GPU works on "
            f"{format_size(tensor.bytes * shares(tensor).get(device, 0))} of it and holds all of it. "
            "Given a host tensor, the wrapper copies each chunk straight to its GPU."
        )
        early = blocks[preparation(blocks, usage, usage.typical) & blocks["uploaded"]]
        early = early[early["size"] >= tensor.bytes / 8]
        sites = sorted({site for _, site in inputs} | set(map(Site, early["file"], early["line"])))
        fix = _fix(evidence.run, usage, [tensor.path for tensor, _ in inputs], sites)
        yield Diagnosis(severity, site, message, fix, what_if, usage=usage)


def _read_by_loss(run: Run, usage: Usage, path: str) -> bool:
    """Return whether the loss's lines name this argument too, as an autoencoder's do. It needs the GPU anyway."""
    call = usage.typical
    names = set(_variables_passed(_nodes_at(run, call.site), path))
    for site in {block.site for block in usage.trace.blocks if block.call == call.id and block.phase == "loss"}:
        nodes = _nodes_at(run, site)
        sizes = {id(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr in ("size", "shape")}
        reads = Counter(node.id for node in nodes if isinstance(node, ast.Name) and id(node) not in sizes)
        # On the wrapper's own line, one of the reads is the wrapper's.
        if any(reads[name] > (site == call.site) for name in names):
            return True
    return False


def _variables_passed(nodes: list[ast.AST], path: str) -> Iterator[str]:
    """Yield the variables that a statement gives as this argument to something that may be the wrapper."""
    for call in nodes:
        if isinstance(call, ast.Call) and _MODULE.fullmatch(ast.unparse(call.func)):
            given = {f"args[{place}]": argument for place, argument in enumerate(call.args)}
            given |= {f"kwargs[{keyword.arg!r}]": keyword.value for keyword in call.keywords}
            if isinstance(argument := given.get(path), ast.Name):
                yield argument.id


def _nodes_at(run: Run, site: Site | None) -> list[ast.AST]:
    excerpt = run.excerpt(site)
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(ast.walk(ast.parse(excerpt.text))) if excerpt else []
    return []


def _fix(run: Run, usage: Usage, paths: list[str], sites: list[Site]) -> str:
    if under_trainer(usage.trace):
        return port_code(run, usage)
    prose = (
        f"Leave the wrapper's {', '.join(paths)} on the host: take out the move to the GPU{at(*sites)}. Keep any "
        "change of dtype there, and still move what is used outside the wrapper, such as the targets:"
    )
    return f"{comment(prose)}\n{EXAMPLE}"


RULE = Rule("input-on-gpu0", "memory", check)
