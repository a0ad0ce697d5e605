"""Rewrites a script's loss as a module that runs inside the wrapper, in the script's own names."""

from __future__ import annotations

import ast
import builtins
import copy
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from dpdoctor.analysis.advice.names import devices_argument, dim_argument, wrapper_call, wrapper_name
from dpdoctor.analysis.advice.statements import (
    assigned,
    calls_in,
    lines_reading,
    names_bound,
    names_read,
    statement_at,
    without_moves,
)
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Transfer

_LIBRARIES = {"torch", "nn", "F", "np", "math"}
_SETTINGS = re.compile(r"[A-Z][A-Z0-9_]*|args|opts?|cfg|config|hparams|device")
_LOSS = re.compile(r"loss|entropy|crit|\bce\b|xent", re.IGNORECASE)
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
# One value for each class, which must reach every replica whole.
_PER_CLASS = ("weight", "pos_weight")


@dataclass
class _Rewrite(ast.NodeTransformer):
    """Turns the data that the statements read into parameters, and the script's objects into attributes."""

    call: ast.Call
    local: set[str] = field(default_factory=set)
    parameters: dict[str, str] = field(default_factory=dict)
    helpers: dict[str, str] = field(default_factory=dict)
    buffers: dict[str, str] = field(default_factory=dict)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        if node.arg not in _PER_CLASS or not _is_reference(node.value):
            return self.generic_visit(node)
        attribute = self.buffers.setdefault(ast.unparse(node.value), node.arg)
        return ast.keyword(node.arg, ast.parse(f"self.{attribute}", mode="eval").body)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = ast.unparse(node.func)
        if function == ast.unparse(self.call.func):
            node.func = ast.parse("self.net", mode="eval").body
        elif _is_reference(node.func) and self._is_the_scripts(node.func) and re.fullmatch(r"(self\.)?\w+", function):
            attribute = self.helpers.setdefault(function, function.rpartition(".")[2])
            node.func = ast.parse(f"self.{attribute}", mode="eval").body
        elif isinstance(node.func, ast.Attribute):
            node.func.value = self.visit(node.func.value)
        node.args = [self.visit(argument) for argument in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node

    def _visit_reference(self, node: ast.expr) -> ast.AST:
        is_fact = isinstance(node, ast.Attribute) and node.attr in ("shape", "device", "dtype", "T")
        if is_fact or not _is_reference(node) or not self._is_the_scripts(node):
            return self.generic_visit(node)
        text = ast.unparse(node)
        if text not in self.parameters:
            word = ([word for word in re.findall(r"[A-Za-z_]\w*", text) if word.isidentifier()] or ["data"])[-1]
            while word in self.parameters.values() or (hasattr(builtins, word) and word != text):
                word += "_"
            self.parameters[text] = word
        return ast.Name(self.parameters[text], ast.Load())

    visit_Name = visit_Attribute = visit_Subscript = _visit_reference

    def _is_the_scripts(self, node: ast.expr) -> bool:
        root = re.split(r"\W", ast.unparse(node))[0]
        is_builtin = hasattr(builtins, root) and root != "input"
        return not (root in self.local or root in _LIBRARIES or is_builtin or _SETTINGS.fullmatch(root))


def _is_reference(node: ast.expr) -> bool:
    """A name, with attributes and keys after it. A slice is work on a tensor."""
    if isinstance(node, ast.Subscript):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        return all(isinstance(part, ast.Constant) for part in parts) and _is_reference(node.value)
    return _is_reference(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def loss_inside_code(run: Run, usage: Usage, output: Transfer, loss_sites: list[Site]) -> str:
    call, statements = _loss_statements(run, usage, loss_sites)
    rewrite, body = _Rewrite(call), []
    for statement in map(copy.deepcopy, statements):
        assert isinstance(statement, ast.Assign | ast.AugAssign)
        statement.value = rewrite.visit(without_moves(statement.value))
        rewrite.local |= names_bound(statement)
        body.append(statement)
    loss, wrapper = assigned(statements[-1]), ast.unparse(call.func).removesuffix(".forward")
    owner = "self." if wrapper.startswith("self.") else ""
    name = owner + re.sub(r"\W+", "_", wrapper.removeprefix("self.")).strip("_") + "_with_loss"
    invocation = f"{name}({', '.join(rewrite.parameters)})"
    dim = usage.wrapper.dim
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
    if output.device != usage.home:
        options += f", output_device={output.device}"
    return _TEMPLATE.format(
        helpers="".join(f", {attribute}" for attribute in given.values()),
        stored="".join(f"\n        {line}" for line in stored),
        parameters=", ".join(rewrite.parameters.values()),
        body=textwrap.indent("\n".join([*map(ast.unparse, body), *ending]), " " * 8),
        name=name,
        wrapper=wrapper,
        passed="".join(f", {expression}" for expression in given) + (f").cuda({usage.home}" if given else ""),
        options=options + dim_argument(usage),
        use="\n".join([*use, *_caveats(run, usage, output, statements)]),
    )


def _count(usage: Usage, output: Transfer, body: list[ast.Assign | ast.AugAssign]) -> str | None:
    """Code for what a replica's loss is a mean over, so that unequal chunks are weighed right. None for a sum."""
    last = body[-1].value
    if output.loss_reduction == "sum":
        if isinstance(last, ast.BinOp) and isinstance(last.op, ast.Div):
            is_counted = any(isinstance(node, ast.Call | ast.Subscript) for node in ast.walk(last.right))
            return ast.unparse(last.right) if is_counted else None
        if "Div" not in output.loss_ops:
            return None
    calls = [call for statement in body for call in calls_in(statement)]
    (forward, *_) = (call for call in calls if ast.unparse(call.func) == "self.net")
    losses = [
        call for call in calls if call is not forward and len(call.args) > 1 and _LOSS.search(ast.unparse(call.func))
    ]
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
            return ast.unparse(ast.Attribute(given[key], "_")).removesuffix("._") + rest
        if "None" in given:
            return f"{ast.unparse(given['None'])}[{key}]{rest}"
    return ast.unparse(forward.args[0]) if forward.args else "inputs"


def _caveats(run: Run, usage: Usage, output: Transfer, statements: list[ast.stmt]) -> Iterator[str]:
    moved = {ast.dump(statement) for statement in statements}
    gone = set().union(*map(names_bound, statements[:-1])) - names_bound(statements[-1])
    site = usage.typical.site
    for line in lines_reading(run, site, gone):
        statement = site and statement_at(run, Site(site.file, line))
        if statement and ast.dump(statement) not in moved:
            yield f"# Line {line} reads the outputs too: move that work inside, and return its result."
    if output.loss_reduction == "sum" and "Div" in output.loss_ops and not isinstance(statements[-1].value, ast.BinOp):  # type: ignore[attr-defined]
        yield "# If the loss is a ratio of sums over the batch, return both sums and divide outside."
    if usage.wrapper.dim:
        yield f"# The targets need their batch in dimension {usage.wrapper.dim} as well."


def _loss_statements(run: Run, usage: Usage, loss_sites: list[Site]) -> tuple[ast.Call, list[ast.stmt]]:
    """The statements from the wrapper's call to the loss, or a general pair if they cannot be followed."""
    call, first = wrapper_call(run, usage), statement_at(run, usage.typical.site)
    first = _as_assignment(first)
    if call is not None and isinstance(first, ast.Assign) and usage.typical.site is not None:
        chain, derived = [first], names_bound(first)
        file, line = usage.typical.site
        for site in sorted(site for site in loss_sites if site.file == file and site.line > line):
            statement = statement_at(run, site)
            # In `(loss * scale).backward()` the loss is complete already.
            if isinstance(statement, ast.Return) or (len(chain) == 1 and _is_only_the_call(first, call)):
                statement = _as_assignment(statement)
            repeats = statement is not None and ast.dump(statement) == ast.dump(chain[-1])
            if isinstance(statement, ast.Assign | ast.AugAssign) and names_read(statement) & derived and not repeats:
                chain.append(statement)  # type: ignore[arg-type]
                derived |= names_bound(statement)
        needed = _leading_to_backward(run, usage, list(chain))
        if needed and needed[0] is first and (len(needed) > 1 or not _is_only_the_call(first, call)):
            return call, needed
    general = ast.parse(f"outputs = {wrapper_name(run, usage)}(inputs)\nloss = criterion(outputs, targets)").body
    return calls_in(general[0])[0], general


def _is_only_the_call(statement: ast.Assign, call: ast.Call) -> bool:
    return ast.dump(statement.value) == ast.dump(call)


def _as_assignment(statement: ast.stmt | None) -> ast.stmt | None:
    """`return criterion(...)` and `criterion(...).backward()` name no loss, so they get one."""
    match statement:
        case (
            ast.Return(value=ast.expr() as value)
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Call() | ast.BinOp() as value, attr="backward")))
        ) if not isinstance(value, ast.Tuple) and "scaler" not in ast.unparse(value):
            return ast.parse(f"loss = {ast.unparse(value)}").body[0]
    return statement


def _leading_to_backward(run: Run, usage: Usage, chain: list[ast.stmt]) -> list[ast.stmt]:
    """Metrics are computed from the outputs too, but the loss does not depend on them."""
    backward = [statement_at(run, span.site) for span in usage.spans("loss-backward", usage.typical)]
    wanted = set().union(*(names_read(statement) for statement in backward if statement))
    if not any(wanted & names_bound(statement) for statement in chain):
        wanted = names_bound(chain[-1])
    needed: list[ast.stmt] = []
    for statement in reversed(chain):
        if names_bound(statement) & wanted:
            needed.insert(0, statement)
            wanted |= names_read(statement)
    return needed
