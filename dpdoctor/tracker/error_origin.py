"""Finds out what an error came from: dpdoctor's own code, or a condition in the script."""

from __future__ import annotations

import ast
import dis
import linecache
import traceback
from types import FrameType

from dpdoctor.compat import frames
from dpdoctor.record.trace import ScriptError

_KEPT_AS = "_dpdoctor_fault"
# dpdoctor raises CUDA's errors on purpose, and passes on those of the functions that it wraps.
_ON_PURPOSE = ("RAISE", "RERAISE", "CALL", "PRECALL", "CACHE", "IMPORT")


def own_fault(error: BaseException) -> str | None:
    """Return the line of dpdoctor's that raised this error by accident, if one did.

    The answer is kept on the error, since dpdoctor's frames are then taken out of its traceback.
    """
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    # An interrupt, or the end of the stack or of memory, can come in any frame.
    has_a_place = isinstance(error, Exception) and not isinstance(error, RecursionError | MemoryError)
    if last is not None and has_a_place and frames.is_ours((code := last.tb_frame.f_code).co_filename):
        is_assertion = type(error) is AssertionError and not error.args
        if is_assertion or not dis.opname[code.co_code[last.tb_lasti]].startswith(_ON_PURPOSE):
            vars(error)[_KEPT_AS] = f"dpdoctor/{code.co_filename.rpartition('/dpdoctor/')[2]}:{last.tb_lineno}"
    return vars(error).get(_KEPT_AS)


def add_condition(described: ScriptError, error: BaseException) -> None:
    """Record which lines decided that the error was raised, so that made-up values there can be named."""
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frames.user_file(frame.f_code.co_filename)]
    if stack:
        add_condition_in(described, stack[-1], isinstance(error, ArithmeticError))


def add_condition_in(described: ScriptError, frame: FrameType | None, is_arithmetic: bool = False) -> None:
    """Do as `add_condition`, given the script's innermost frame."""
    if frame is None:
        return
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError, RecursionError):
        return
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node.lineno <= (described.line or 0) <= (node.end_lineno or 0)
    ]
    tests: list[ast.AST] = []
    if around and isinstance(around[-1], ast.Assert):
        tests = [around[-1].test]
    elif around and (isinstance(around[-1], ast.Raise) or described.type == "SystemExit"):
        tests = [node.test for node in around if isinstance(node, ast.If)]
    elif is_arithmetic:
        tests = [*around[-1:]]
    nodes = [node for test in tests for node in ast.walk(test) if isinstance(node, ast.expr)]
    described.deciding_lines = sorted({node.lineno for node in nodes})
    names = {**frame.f_globals, **frame.f_locals}
    described.decided_by_a_float = any(isinstance(n, ast.Name) and isinstance(names.get(n.id), float) for n in nodes)
