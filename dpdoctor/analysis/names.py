"""Reads the script's own names out of a run's excerpts. They word a cure; they never decide a finding."""

from __future__ import annotations

import ast
import builtins
import copy
import re
import warnings

from dpdoctor.analysis.usage import Usage
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run

_MODEL = re.compile(r"model|net", re.IGNORECASE)
_OBJECT = re.compile(r"(self\.)?\w+(\[.*\])?")


def statement_at(run: Run, site: Site | None) -> ast.stmt | None:
    excerpt = run.excerpt(site)
    if excerpt is None:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            body = ast.parse(excerpt.text).body
    except (SyntaxError, ValueError, RecursionError):
        return None
    return body[0] if len(body) == 1 else None


def assigned(statement: ast.stmt | None) -> str | None:
    """What a statement assigns to, such as `model` or `self.net`."""
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0])
    return ast.unparse(statement.target) if isinstance(statement, ast.AnnAssign | ast.AugAssign) else None


def calls_in(node: ast.AST | None) -> list[ast.Call]:
    return [found for found in ast.walk(node) if isinstance(found, ast.Call)] if node else []


def names_read(node: ast.AST) -> set[str]:
    return {found.id for found in ast.walk(node) if isinstance(found, ast.Name) and isinstance(found.ctx, ast.Load)}


def names_bound(node: ast.AST) -> set[str]:
    return {found.id for found in ast.walk(node) if isinstance(found, ast.Name) and isinstance(found.ctx, ast.Store)}


def construction(run: Run, usage: Usage) -> ast.Call | None:
    """The `DataParallel(...)` expression, unless a framework built the wrapper."""
    calls = calls_in(statement_at(run, usage.wrapper.site))
    return next((call for call in calls if "parallel" in ast.unparse(call.func).rpartition(".")[2].lower()), None)


def wrapper_name(run: Run, usage: Usage) -> str:
    """What the wrapper is called where it is built."""
    return (construction(run, usage) and assigned(statement_at(run, usage.wrapper.site))) or "model"


def wrapped_module(run: Run, usage: Usage) -> str:
    """The expression that is handed to the wrapper, with no move to a GPU."""
    built = construction(run, usage)
    return ast.unparse(without_moves(built.args[0])) if built and built.args else wrapper_name(run, usage)


def lines_reading(run: Run, after: Site | None, variables: set[str]) -> list[int]:
    """The lines soon after this one, of those that the run points at, that read any of these variables."""
    if after is None:
        return []
    near = [found for found in run.excerpts if found.file == after.file and 0 < found.first_line - after.line < 30]
    statements = {found.first_line: statement_at(run, Site(found.file, found.line)) for found in near}
    return sorted(line for line, statement in statements.items() if statement and names_read(statement) & variables)


def wrapper_call(run: Run, usage: Usage) -> ast.Call | None:
    """The expression that calls the wrapper. Inside a function it may go by another name."""
    statement = statement_at(run, usage.typical.site)
    calls, name = calls_in(statement), wrapper_name(run, usage)
    for call in calls:
        if ast.unparse(call.func).removesuffix(".forward") == name:
            return call
    plain = [call for call in objects_called(statement) if call.args or call.keywords]
    likely = [call for call in plain if _MODEL.search(ast.unparse(call.func))]
    # The innermost: a loss may be wrapped around it.
    return next(iter(likely or plain), None)


def is_move(node: ast.AST) -> bool:
    """`x.cuda(...)`, or `x.to(...)` with no dtype in sight."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    arguments = " ".join(ast.unparse(part) for part in (*node.args, *node.keywords))
    names_a_type = any(word in arguments for word in ("dtype", "float", "half", "long", "torch.int", "memory_format"))
    return node.func.attr == "cuda" or (node.func.attr == "to" and not names_a_type)


def without_moves(node: ast.AST, only: set[str] | None = None) -> ast.AST:
    """A copy with `.cuda()` and `.to(device)` taken off everything, or off the expressions in `only`."""

    class Strip(ast.NodeTransformer):
        def visit_Call(self, call: ast.Call) -> ast.AST:
            self.generic_visit(call)
            if not (is_move(call) and isinstance(call.func, ast.Attribute)):
                return call
            return call.func.value if only is None or ast.unparse(call.func.value) in only else call

    stripped: ast.AST = Strip().visit(copy.deepcopy(node))
    return stripped


def objects_called(node: ast.AST | None) -> list[ast.Call]:
    """The calls that may be of a module, in the order in which they run."""
    found = [call for child in ast.iter_child_nodes(node) for call in objects_called(child)] if node else []
    if isinstance(node, ast.Call) and _OBJECT.fullmatch(name := ast.unparse(node.func)) and not hasattr(builtins, name):
        found.append(node)
    return found
