"""What the script calls its wrappers and their modules, read from the run's excerpts."""

from __future__ import annotations

import ast
import re

from dpdoctor.analysis.advice.statements import (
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


def construction(run: Run, usage: Usage) -> ast.Call | None:
    """The `DataParallel(...)` expression, unless a framework built the wrapper."""
    return call_named(statement_at(run, usage.wrapper.site), "parallel")


def name_of(run: Run, wrapper: Wrapper | None) -> str:
    """What the script calls a wrapper where it builds it."""
    statement = statement_at(run, wrapper.site) if wrapper else None
    is_built_here = call_named(statement, "parallel") or call_named(statement, "ddp")
    return (is_built_here and assigned(statement)) or "model"


def wrapper_name(run: Run, usage: Usage) -> str:
    return name_of(run, usage.wrapper)


def wrapped_module(run: Run, usage: Usage) -> str:
    """The expression that is handed to the wrapper, with no move to a GPU."""
    built = construction(run, usage)
    return ast.unparse(without_moves(built.args[0])) if built and built.args else wrapper_name(run, usage)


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
