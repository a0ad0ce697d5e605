"""Rewrites a script's loss as a module that runs inside the wrapper, in the script's own names."""

from __future__ import annotations

import ast
import copy
import math
import re
import textwrap
from collections.abc import Iterator

from dpdoctor.analysis.advice.loss_rewriter import Rewriter
from dpdoctor.analysis.advice.loss_statements import Assignment, loss_statements
from dpdoctor.analysis.advice.names import devices_argument, dim_argument
from dpdoctor.analysis.advice.statements import (
    as_operand,
    assigned,
    calls_in,
    lines_reading,
    names_bound,
    names_read,
    statement_at,
    without_moves,
)
from dpdoctor.analysis.batch import batch_of, rows_of
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Transfer

_LOSS = re.compile(r"loss|entropy|crit|\bce\b|xent", re.IGNORECASE)
_MASK = re.compile(r"(?!use_|with_)\w*masks?")
_RESHAPES = ("flatten", "view", "reshape")
# A second term, which is a mean over something other than the classified targets.
_OTHER_MEANS = {"Mean", "MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"}

_TEMPLATE = """\
class WithLoss(torch.nn.Module):
    def __init__(self, net{helpers}):
        super().__init__()
        self.net = net{stored}

    def forward(self, {parameters}):
{body}

{name} = torch.nn.DataParallel(
    WithLoss({wrapper}.module{passed}){options})
...
{use}"""


def loss_inside_code(run: Run, usage: Usage, output: Transfer, loss_sites: list[Site]) -> str:
    call, statements = loss_statements(run, usage, loss_sites)
    rewrite, body = Rewriter(call), []
    for statement in map(copy.deepcopy, statements):
        statement.value = rewrite.visit(without_moves(statement.value))
        rewrite.local |= names_bound(statement)
        body.append(statement)
    loss, wrapper = assigned(statements[-1]), ast.unparse(call.func).removesuffix(".forward")
    owner = "self." if wrapper.startswith("self.") else ""
    name = owner + re.sub(r"\W+", "_", wrapper.removeprefix("self.")).strip("_") + "_with_loss"
    dim, flat = usage.wrapper.dim, _flattened_early(usage, output, body)
    arguments = [
        _by_sample(usage, call, argument) if parameter in flat else argument
        for argument, parameter in rewrite.parameters.items()
    ]
    flattening = [f"{each} = {each}.flatten(0, 1)" for each in rewrite.parameters.values() if each in flat]
    invocation = f"{name}({', '.join(arguments)})"
    shaped = f"reshape(1{', 1' * dim})"
    count = _count(usage, output, body)
    if count is None:
        ending, use = [f"return {loss}.{shaped}"], [f"{loss} = {invocation}.sum()"]
    else:
        ending = [
            f"count = torch.as_tensor({count}).to({loss}.device).detach()",
            f"return torch.where(count > 0, {loss} * count, 0).{shaped}, count.{shaped}",
        ]
        use = [f"sums, counts = {invocation}", f"{loss} = sums.sum() / counts.sum()"]
    stored = [f"self.{helper} = {helper}" for helper in rewrite.helpers.values()]
    stored += [f'self.register_buffer("{buffer}", {buffer})' for buffer in rewrite.buffers.values()]
    given = rewrite.helpers | rewrite.buffers
    options = devices_argument(usage, wrapper)
    if output.device != usage.source_device:
        options += f", output_device={output.device}"
    return _TEMPLATE.format(
        helpers="".join(f", {attribute}" for attribute in given.values()),
        stored="".join(f"\n        {line}" for line in stored),
        parameters=", ".join(rewrite.parameters.values()),
        body=textwrap.indent("\n".join([*flattening, *map(ast.unparse, body), *ending]), " " * 8),
        name=name,
        wrapper=wrapper,
        passed="".join(f", {expression}" for expression in given) + (f").cuda({usage.source_device}" if given else ""),
        options=options + dim_argument(usage),
        use="\n".join([*use, *_caveats(run, usage, output, statements)]),
    )


def _calls(*nodes: ast.AST) -> list[ast.Call]:
    return [call for node in nodes for call in calls_in(node)]


def _method(call: ast.Call) -> str | None:
    return call.func.attr if isinstance(call.func, ast.Attribute) else None


def _model_call(body: list[Assignment]) -> ast.Call:
    return next(call for call in _calls(*body) if ast.unparse(call.func) == "self.net")


def _loss_calls(*nodes: ast.AST) -> list[ast.Call]:
    return [call for call in _calls(*nodes) if _LOSS.search(ast.unparse(call.func))]


def _flattened_early(usage: Usage, output: Transfer, body: list[Assignment]) -> set[str]:
    """Targets and masks with a row for each token. Scatter would cut those in the middle of a sample.

    They are the ones that meet flattened outputs, and that these statements do not reshape.
    """
    reshapes = [call for call in _calls(*body) if _method(call) in _RESHAPES]
    batch = batch_of(usage.typical)
    if batch is None or usage.wrapper.dim > 1:
        return set()
    returned_flat = rows_of(output) > rows_of(batch) and rows_of(output) % rows_of(batch) == 0
    if not returned_flat and not any(_joins_first_axes(call, output.shape.sizes) for call in reshapes):
        return set()
    read = set().union(*map(names_read, body))
    found = set() if usage.wrapper.dim else set(filter(_MASK.fullmatch, read))
    for call in _loss_calls(*body):
        for target in [*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "target")]:
            if bare := re.fullmatch(r"(\w+)(\.\w+\(\))*", ast.unparse(target)):
                found.add(bare[1])
    reshaped = set().union(*(names_read(call.func) for call in reshapes if not _loss_calls(call.func)))
    return found - reshaped - names_read(_model_call(body))


def _joins_first_axes(reshape: ast.Call, sizes: tuple[int, ...]) -> bool:
    """As `flatten(0, 1)`, `view(-1, classes)` and `view(rows * steps, -1)` do to a tensor of these sizes."""
    first = ast.unparse(reshape.args[0]) if reshape.args else "0"
    axes_left = 1 if _method(reshape) == "flatten" else len(reshape.args)
    return (first in ("0", "-1") or "*" in first) and len(sizes) > axes_left and math.prod(sizes[1:]) > 1


def _by_sample(usage: Usage, call: ast.Call, flat: str) -> str:
    """Code that gives a flattened tensor its batch dimension back."""
    bare = without_moves(call)
    assert isinstance(bare, ast.Call)
    rows = f"{_batch_argument(usage, bare)}.size({usage.wrapper.dim})"
    return f"{flat}.unflatten(0, (-1, {rows}))" if usage.wrapper.dim else f"{flat}.unflatten(0, ({rows}, -1))"


def _count(usage: Usage, output: Transfer, body: list[Assignment]) -> str | None:
    """Code for what a replica's loss is a mean over, so that unequal chunks are weighed right. None for a sum."""
    last = body[-1].value
    if output.loss_reduction == "sum":
        if isinstance(last, ast.BinOp) and isinstance(last.op, ast.Div):
            is_counted = any(isinstance(node, ast.Call | ast.Subscript) for node in ast.walk(last.right))
            return ast.unparse(last.right) if is_counted else None
        if "Div" not in output.loss_ops:
            return None
    forward, losses = _model_call(body), [call for call in _loss_calls(*body) if len(call.args) > 1]
    if output.ignored_target is not None and len(losses) == 1 and not _OTHER_MEANS.intersection(output.loss_ops):
        targets = losses[0].args[1]
        counted = ast.Compare(targets, [ast.NotEq()], [ast.Constant(output.ignored_target)])
        if not output.weighs_classes:
            return f"({ast.unparse(counted)}).sum()"
        weights = next(
            (k.value for k in losses[0].keywords if k.arg == "weight"), ast.Attribute(losses[0].func, "weight")
        )
        return f"{ast.unparse(ast.Subscript(weights, ast.Subscript(targets, counted)))}.sum()"
    return f"{_batch_argument(usage, forward)}.size({usage.wrapper.dim})"


def _batch_argument(usage: Usage, forward: ast.Call) -> str:
    """Code for a tensor that the model is given, which may sit inside a dict or a list."""
    for tensor in usage.typical.inputs:
        found = re.fullmatch(r"(args|kwargs)\[(.+?)\](.*)", tensor.path)
        if found is None:
            continue
        kind, key, rest = found.groups()
        given = {str(place): value for place, value in enumerate(forward.args)} if kind == "args" else {}
        given |= {repr(keyword.arg): keyword.value for keyword in forward.keywords if kind == "kwargs"}
        if key in given and isinstance(value := given[key], ast.Starred):
            return f"{ast.unparse(value.value)}[0]{rest}"
        if key in given:
            return as_operand(given[key]) + rest
        if "None" in given:
            return f"{ast.unparse(given['None'])}[{key}]{rest}"
    return ast.unparse(forward.args[0]) if forward.args else "inputs"


def _caveats(run: Run, usage: Usage, output: Transfer, statements: list[Assignment]) -> Iterator[str]:
    moved = {ast.dump(statement) for statement in statements}
    gone = set().union(*map(names_bound, statements[:-1])) - names_bound(statements[-1])
    site = usage.typical.site
    for line in lines_reading(run, site, gone):
        statement = site and statement_at(run, Site(site.file, line))
        if statement and ast.dump(statement) not in moved:
            yield f"# Line {line} reads the outputs too: move that work inside, and return its result."
    if output.loss_reduction == "sum" and "Div" in output.loss_ops and not isinstance(statements[-1].value, ast.BinOp):
        yield "# If the loss is a ratio of sums over the batch, return both sums and divide outside."
    if usage.wrapper.dim:
        yield f"# The targets need their batch in dimension {usage.wrapper.dim} as well."
