"""Finds the tensor, module or device of another GPU that a replica used."""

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
from dpdoctor.strategies.dp.record import CrossDeviceRef

Stack = list[tuple[FrameType, int]]

_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")


def find_cross_device_ref(error: BaseException, original: nn.Module, device: int) -> CrossDeviceRef | None:
    """Search a failed replica's traceback for something that is not on its `device`."""
    stack = list(traceback.walk_tb(error.__traceback__))
    return _module_on_other_gpu(stack, original, device) or next(_values_on_other_gpu(stack, device), None)


def asks_for_parameters(error: BaseException) -> bool:
    """Return whether the code that raised the error calls `parameters()`."""
    stack = list(traceback.walk_tb(error.__traceback__))
    # A generator or a call such as `torch.stack` may fail one frame further in.
    return any(not {"parameters", "named_parameters"}.isdisjoint(frame.f_code.co_names) for frame, _ in stack[-2:])


def ref_to_original(module: nn.Module, original: nn.Module, site: Site | None) -> CrossDeviceRef:
    """Return how a replica reached `module`: through a bound method or closure, or as an unregistered module."""
    parts = {id(part) for part in original.modules()}
    for part in original.modules() if id(module) in parts else ():
        for name, value in vars(part).items():
            if any(id(held) in parts for held in _held_by(value)):
                return CrossDeviceRef(
                    "method", name, site, method=value.__name__ if isinstance(value, MethodType) else None
                )
    return CrossDeviceRef("module", type(module).__name__, site)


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


def _module_on_other_gpu(stack: Stack, original: nn.Module, device: int) -> CrossDeviceRef | None:
    for depth, (frame, _) in enumerate(stack):
        module = frame.f_locals.get("self")
        if not isinstance(module, nn.Module) or getattr(module, "_is_replica", False):
            continue
        if any(gpu_of(tensor) not in (None, device) for tensor in (*module.parameters(), *module.buffers())):
            return ref_to_original(module, original, _site(stack[:depth]) or _site(stack))
    return None


def _names_up_to(code: CodeType, last_line: int) -> list[tuple[str, int]]:
    """Return the attributes and outer variables that a function reads, each with its line, the latest first."""
    lines = {offset: line for start, end, line in code.co_lines() if line for offset in range(start, end, 2)}
    reads = [op for op in dis.get_instructions(code) if op.opname in _READS and op.offset in lines]
    found = [(op.argval, lines[op.offset]) for op in reads if lines[op.offset] <= last_line]
    return sorted(found, key=lambda pair: -pair[1])


def _values_on_other_gpu(stack: Stack, device: int) -> Iterator[CrossDeviceRef]:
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
                    yield CrossDeviceRef(kind, name, site, shape_of(tensor))
            named = re.fullmatch(r"cuda:(\d+)", str(value)) if isinstance(value, str | torch.device) else None
            if named and int(named[1]) != device:
                yield CrossDeviceRef("device", f"self.{name}" if name in attributes else name, site)
