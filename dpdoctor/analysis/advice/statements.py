"""Parses the statements that a run points at, looks into them and edits them."""

from __future__ import annotations

import ast
import builtins
import copy
import re
import warnings
from typing import TypeVar

from dpdoctor.record.basics import Site
from dpdoctor.record.run import Run

_Node = TypeVar("_Node", ast.expr, ast.stmt)

_EMPTY_BODY = "\n    pass"
_OBJECT = re.compile(r"(self\.)?\w+(\[.*\])?")


def statement_at(run: Run, site: Site | None) -> ast.stmt | None:
    """Each call parses it afresh, so the caller may edit it."""
    excerpt = run.excerpt(site)
    return _parsed(excerpt.text) if excerpt else None


def statement_or_head_at(run: Run, site: Site | None) -> ast.stmt | None:
    """Also the head of a `for`, `if` or `with`, which is given an empty body."""
    excerpt = run.excerpt(site)
    return (_parsed(excerpt.text) or _parsed(excerpt.text + _EMPTY_BODY)) if excerpt else None


def _parsed(text: str) -> ast.stmt | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            body = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError):
        return None
    return body[0] if len(body) == 1 else None


def unparsed(statement: ast.AST) -> str:
    return ast.unparse(statement).removesuffix(_EMPTY_BODY)


def as_operand(node: ast.expr) -> str:
    """In brackets, where it needs them before a dot."""
    return ast.unparse(ast.Attribute(node, "_")).removesuffix("._")


def source_at(run: Run, site: Site | None) -> str | None:
    statement = statement_or_head_at(run, site)
    return None if statement is None else unparsed(statement)


def lines_reading(run: Run, after: Site | None, variables: set[str]) -> list[int]:
    """The lines soon after this one, of those that the run points at, that read any of these variables."""
    if after is None:
        return []
    near = [found for found in run.excerpts if found.file == after.file and 0 < found.first_line - after.line < 30]
    statements = {found.first_line: statement_at(run, Site(found.file, found.line)) for found in near}
    return sorted(line for line, statement in statements.items() if statement and names_read(statement) & variables)


def assigned(statement: ast.stmt | None) -> str | None:
    """What a statement assigns to, such as `model` or `self.net`."""
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0])
    return ast.unparse(statement.target) if isinstance(statement, ast.AnnAssign | ast.AugAssign) else None


def names_read(node: ast.AST) -> set[str]:
    return {found.id for found in ast.walk(node) if isinstance(found, ast.Name) and isinstance(found.ctx, ast.Load)}


def names_bound(node: ast.AST) -> set[str]:
    return {found.id for found in ast.walk(node) if isinstance(found, ast.Name) and isinstance(found.ctx, ast.Store)}


def calls_in(node: ast.AST | None) -> list[ast.Call]:
    return [found for found in ast.walk(node) if isinstance(found, ast.Call)] if node else []


def call_named(statement: ast.AST | None, word: str) -> ast.Call | None:
    """The call whose function has `word` in its last name, in any case."""
    return next((c for c in calls_in(statement) if word in ast.unparse(c.func).rpartition(".")[2].lower()), None)


def objects_called(node: ast.AST | None) -> list[ast.Call]:
    """The calls that may be of a module, in the order in which they run."""
    found = [call for child in ast.iter_child_nodes(node) for call in objects_called(child)] if node else []
    if isinstance(node, ast.Call) and _OBJECT.fullmatch(name := ast.unparse(node.func)) and not hasattr(builtins, name):
        found.append(node)
    return found


def is_move(node: ast.AST) -> bool:
    """`x.cuda(...)`, or `x.to(...)` with no dtype in sight."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    arguments = " ".join(ast.unparse(part) for part in (*node.args, *node.keywords))
    names_a_type = any(word in arguments for word in ("dtype", "float", "half", "long", "torch.int", "memory_format"))
    return node.func.attr == "cuda" or (node.func.attr == "to" and not names_a_type)


def without_moves(node: _Node, only: set[str] | None = None) -> _Node:
    """A copy with `.cuda()` and `.to(device)` taken off everything, or off the expressions in `only`."""

    class Strip(ast.NodeTransformer):
        def visit_Call(self, call: ast.Call) -> ast.AST:
            self.generic_visit(call)
            if not (is_move(call) and isinstance(call.func, ast.Attribute)):
                return call
            return call.func.value if only is None or ast.unparse(call.func.value) in only else call

    stripped: _Node = Strip().visit(copy.deepcopy(node))
    return stripped


def with_keyword(run: Run, site: Site | None, word: str, name: str, value: str) -> str | None:
    """The statement with one keyword set in the call that `word` finds, in place of any that it overrides."""
    statement = statement_or_head_at(run, site)
    call = call_named(statement, word)
    if statement is None or call is None:
        return None
    call.keywords = [keyword for keyword in call.keywords if keyword.arg != name]
    call.keywords.append(ast.keyword(name, ast.Name(value)))
    return unparsed(statement)
