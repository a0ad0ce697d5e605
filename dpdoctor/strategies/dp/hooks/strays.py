"""Finds, in the traceback of a replica that failed, the thing of the original's that it used."""

from __future__ import annotations

import contextlib
import dis
import functools
import re
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Literal

import torch
from torch import nn

from dpdoctor.backends.tensors import gpu_of, shape_of, tensors_in
from dpdoctor.compat import frames
from dpdoctor.record.basics import Site
from dpdoctor.strategies.dp.record import Stray

Stack = list[tuple[FrameType, int]]

_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")


def find_stray(error: BaseException, original: nn.Module, device: int) -> Stray | None:
    stack = list(traceback.walk_tb(error.__traceback__))
    return _foreign_module(stack, original, device) or next(_foreign_values(stack, device), None)


def asks_for_parameters(error: BaseException) -> bool:
    stack = list(traceback.walk_tb(error.__traceback__))
    # A generator or a call such as `torch.stack` may fail one frame further in.
    return any(not {"parameters", "named_parameters"}.isdisjoint(frame.f_code.co_names) for frame, _ in stack[-2:])


def stray_module(module: nn.Module, original: nn.Module, site: Site | None) -> Stray:
    """How a replica came to run `module`: by a method or closure that holds the original, or by keeping it unlisted."""
    parts = {id(part) for part in original.modules()}
    for part in original.modules() if id(module) in parts else ():
        for name, value in vars(part).items():
            if any(id(held) in parts for held in _held_by(value)):
                return Stray("method", name, site, method=value.__name__ if isinstance(value, MethodType) else None)
    return Stray("module", type(module).__name__, site)


def _held_by(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [*function.args, *_held_by(function.func)]
    if isinstance(function, MethodType):
        return [function.__self__]
    held = []
    for cell in (function.__closure__ or ()) if isinstance(function, FunctionType) else ():
        # A variable that is not yet bound leaves its cell empty.
        with contextlib.suppress(ValueError):
            held.append(cell.cell_contents)
    return held


def _site(stack: Stack) -> Site | None:
    return frames.first_user_site((frame.f_code.co_filename, line) for frame, line in reversed(stack))


def _foreign_module(stack: Stack, original: nn.Module, device: int) -> Stray | None:
    for depth, (frame, _) in enumerate(stack):
        module = frame.f_locals.get("self")
        if not isinstance(module, nn.Module) or getattr(module, "_is_replica", False):
            continue
        if any(gpu_of(tensor) not in (None, device) for tensor in (*module.parameters(), *module.buffers())):
            return stray_module(module, original, _site(stack[:depth]) or _site(stack))
    return None


def _names_up_to(code: CodeType, last_line: int) -> list[tuple[str, int]]:
    """The attributes and outer variables that a function reads, each with its line, the latest first."""
    lines = {offset: line for start, end, line in code.co_lines() if line for offset in range(start, end, 2)}
    reads = [op for op in dis.get_instructions(code) if op.opname in _READS and op.offset in lines]
    found = [(op.argval, lines[op.offset]) for op in reads if lines[op.offset] <= last_line]
    return sorted(found, key=lambda pair: -pair[1])


def _foreign_values(stack: Stack, device: int) -> Iterator[Stray]:
    for frame, line in reversed(stack):
        if frames.user_file(frame.f_code.co_filename) is None:
            continue
        code, owner = frame.f_code, frame.f_locals.get("self")
        attributes = vars(owner) if isinstance(owner, nn.Module) else {}
        outer = {**frame.f_globals, **{name: frame.f_locals.get(name) for name in code.co_freevars}}
        for name, named_in in _names_up_to(code, line):
            site = _site([(frame, named_in)])
            kind: Literal["attribute", "variable"] = "attribute" if name in attributes else "variable"
            value = attributes.get(name, outer.get(name))
            for _, tensor in tensors_in(value):
                if gpu_of(tensor) not in (None, device):
                    yield Stray(kind, name, site, shape_of(tensor))
            named = re.fullmatch(r"cuda:(\d+)", str(value)) if isinstance(value, str | torch.device) else None
            if named and int(named[1]) != device:
                yield Stray("device", f"self.{name}" if name in attributes else name, site)
