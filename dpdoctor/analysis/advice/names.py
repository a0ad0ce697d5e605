"""What the script calls its wrappers and their modules, read from the run's excerpts."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from dpdoctor.analysis.advice.statements import (
    as_operand,
    assigned,
    call_named,
    calls_in,
    objects_called,
    statement_at,
    without_moves,
)
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Wrapper

_MODEL = re.compile(r"model|net", re.IGNORECASE)


class Construction(NamedTuple):
    """The statement that builds a wrapper, the `DataParallel(...)` in it, and the module that this is given."""

    statement: ast.stmt
    call: ast.Call
    module: ast.expr


def name_of(run: Run, wrapper: Wrapper | None) -> str:
    """What the script calls a wrapper where it builds it."""
    statement = statement_at(run, wrapper.site) if wrapper else None
    is_built_here = call_named(statement, "parallel") or call_named(statement, "ddp")
    return (is_built_here and assigned(statement)) or "model"


def wrapper_name(run: Run, usage: Usage) -> str:
    return name_of(run, called_wrapper(run, usage))


def construction(run: Run, wrapper: Wrapper) -> Construction | None:
    """None if a framework built the wrapper."""
    statement = statement_at(run, wrapper.site)
    call = call_named(statement, "parallel")
    if statement is None or call is None:
        return None
    modules = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "module")]
    return Construction(statement, call, modules[0]) if modules else None


def wrapped_module(run: Run, usage: Usage) -> str:
    """The expression that is handed to the wrapper, with no move to a GPU. A method's call may follow it."""
    built = construction(run, called_wrapper(run, usage))
    return as_operand(without_moves(built.module)) if built else wrapper_name(run, usage)


def is_built_from(run: Run, outer: Wrapper, inner: Wrapper) -> bool:
    """As in `outer = DataParallel(WithLoss(inner.module))`."""
    built, name = construction(run, outer), name_of(run, inner)
    if built is None or inner.id >= outer.id or name == name_of(run, outer):
        return False
    return any(
        isinstance(node, ast.Attribute) and ast.unparse(node) == f"{name}.module" for node in ast.walk(built.module)
    )


def called_wrapper(run: Run, usage: Usage) -> Wrapper:
    """The record gives all of a module's calls to its latest wrapper, though the script may call an earlier one."""
    latest = usage.wrapper
    called = {ast.unparse(call.func) for call in calls_in(statement_at(run, usage.typical.site))}
    for earlier in usage.trace.wrappers:
        is_twin = earlier.module_type == latest.module_type and is_built_from(run, latest, earlier)
        if is_twin and name_of(run, earlier) in called and name_of(run, latest) not in called:
            return earlier
    return latest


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


def devices_argument(usage: Usage, name: str) -> str:
    """What a new wrapper needs after its module, to use the GPUs of this one, which goes by `name`."""
    is_default = usage.wrapper.devices == [gpu.index for gpu in usage.trace.gpus]
    return "" if is_default else f", {name}.device_ids"


def dim_argument(usage: Usage) -> str:
    return f", dim={usage.wrapper.dim}" if usage.wrapper.dim else ""


def submodule(model: str, path: str) -> str:
    """Code that reaches a layer by its path, such as `model.blocks[0]` for `blocks.0`."""
    steps = (f".{x}" if x.isidentifier() else f"[{x}]" if x.isdigit() else f"[{x!r}]" for x in path.split(".") if x)
    return model + "".join(steps)
