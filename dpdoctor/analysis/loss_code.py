"""Rewrites a script's loss as a module that runs inside the wrapper, in the script's own names."""

from __future__ import annotations

import ast
import builtins
import copy
import re
import textwrap
from dataclasses import dataclass, field

from dpdoctor.analysis import names
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run

_LIBRARIES = {"torch", "nn", "F", "np", "math"}
_SETTINGS = re.compile(r"[A-Z][A-Z0-9_]*|args|opts?|cfg|config|hparams|device")

_TEMPLATE = """\
class WithLoss(torch.nn.Module):
    def __init__(self, net{helpers}):
        super().__init__()
        self.net = net{stored}

    def forward(self, {parameters}):
{body}
        return {returned}

{name}_with_loss = torch.nn.DataParallel(WithLoss({wrapper}.module{passed}){options})
...
{use}"""


@dataclass
class _Rewrite(ast.NodeTransformer):
    """Turns the data that the statements read into parameters, and the script's objects into attributes."""

    call: ast.Call
    local: set[str] = field(default_factory=set)
    parameters: dict[str, str] = field(default_factory=dict)
    helpers: dict[str, str] = field(default_factory=dict)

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


def loss_inside_code(run: Run, usage: Usage, loss_sites: list[Site], is_sum: bool) -> str:
    call, statements = _loss_statements(run, usage, loss_sites)
    rewrite = _Rewrite(call)
    body = []
    for statement in statements:
        statement = copy.deepcopy(statement)
        assert isinstance(statement, ast.Assign | ast.AugAssign)
        statement.value = rewrite.visit(names.without_moves(statement.value))
        rewrite.local |= names.names_bound(statement)
        body.append(ast.unparse(statement))
    loss, wrapper = names.assigned(statements[-1]), ast.unparse(call.func).removesuffix(".forward")
    name = re.sub(r"\W+", "_", wrapper.removeprefix("self.")).strip("_")
    passed, parameters = list(rewrite.parameters) or ["inputs"], list(rewrite.parameters.values()) or ["inputs"]
    invocation = f"{name}_with_loss({', '.join(passed)})"
    dim = usage.wrapper.dim
    if is_sum:
        returned, use = f"{loss}.reshape(1{', 1' * dim})", f"{loss} = {invocation}.sum()"
    else:
        returned = f"{loss}.reshape(1{', 1' * dim}) * {_rows(parameters[0], dim)}"
        use = (
            f"{loss} = {invocation}.sum() / {_rows(passed[0], dim)}\n"
            "# That weighs each GPU by its rows. With ignored targets or class weights,\n"
            "# return each GPU's sum and count, and divide their totals."
        )
    is_default = usage.wrapper.devices == [gpu.index for gpu in usage.trace.gpus]
    return _TEMPLATE.format(
        helpers="".join(f", {helper}" for helper in rewrite.helpers.values()),
        stored="".join(f"\n        self.{helper} = {helper}" for helper in rewrite.helpers.values()),
        parameters=", ".join(parameters),
        body=textwrap.indent("\n".join(body), " " * 8),
        returned=returned,
        name=name,
        wrapper=wrapper,
        passed="".join(f", {helper}" for helper in rewrite.helpers),
        options=("" if is_default else f", {wrapper}.device_ids") + (f", dim={dim}" if dim else ""),
        use=use,
    )


def _rows(tensor: str, dim: int) -> str:
    return f"{tensor}.size({dim})" if dim else f"len({tensor})"


def _loss_statements(run: Run, usage: Usage, loss_sites: list[Site]) -> tuple[ast.Call, list[ast.stmt]]:
    """The statements from the wrapper's call to the loss, or a general pair if they cannot be followed."""
    call, first = names.wrapper_call(run, usage), names.statement_at(run, usage.typical.site)
    if call is not None and isinstance(first, ast.Assign) and usage.typical.site is not None:
        chain, derived = [first], names.names_bound(first)
        file, line = usage.typical.site
        for site in sorted(site for site in loss_sites if site.file == file and site.line > line):
            statement = names.statement_at(run, site)
            repeats = statement is not None and ast.dump(statement) == ast.dump(chain[-1])
            if (
                isinstance(statement, ast.Assign | ast.AugAssign)
                and names.names_read(statement) & derived
                and not repeats
            ):
                chain.append(statement)  # type: ignore[arg-type]
                derived |= names.names_bound(statement)
        needed = _leading_to_backward(run, usage, list(chain))
        if needed and needed[0] is first and (len(needed) > 1 or first.value is not call):
            return call, needed
    general = ast.parse(f"outputs = {names.wrapper_name(run, usage)}(inputs)\nloss = criterion(outputs, targets)").body
    return names.calls_in(general[0])[0], general


def _leading_to_backward(run: Run, usage: Usage, chain: list[ast.stmt]) -> list[ast.stmt]:
    """Metrics are computed from the outputs too, but the loss does not depend on them."""
    backward = [names.statement_at(run, span.site) for span in usage.spans("loss-backward", usage.typical)]
    wanted = set().union(*(names.names_read(statement) for statement in backward if statement))
    if not any(wanted & names.names_bound(statement) for statement in chain):
        wanted = names.names_bound(chain[-1])
    needed: list[ast.stmt] = []
    for statement in reversed(chain):
        if names.names_bound(statement) & wanted:
            needed.insert(0, statement)
            wanted |= names.names_read(statement)
    return needed
