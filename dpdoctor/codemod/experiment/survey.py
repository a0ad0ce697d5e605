"""Describes the values of a script's expressions, so that a patch rests on what they are and not on their names."""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import itertools
import math
import numbers
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

from dpdoctor.backends.tensors import gpu_of, shape_of, tensors_in
from dpdoctor.codemod.experiment.products import multiplies_results
from dpdoctor.codemod.experiment.reductions import reductions_of
from dpdoctor.compat import frames
from dpdoctor.record.proof import SURVEYOR, ValueInfo

_MAX_LOOKS = 200
_MAX_TENSORS = 200
_MAX_GPUS = 64
_MAX_LITERAL = 40
_TORCHS_CRITERIA = "torch.nn.modules.loss"
_WRAPPERS_WORK = ("__init__", "__call__", "forward", "scatter", "replicate", "gather")
_DEPEND_ON_SPLIT = nn.modules.batchnorm._BatchNorm | nn.modules.dropout._DropoutNd
_STORES = {"STORE_ATTR", "STORE_GLOBAL"}
# Calls that report or keep something, or that turn a tensor into a number which the graph then takes for a constant.
_EFFECTS = {"print", "log", "info", "add_scalar", "update", "copy_", "add_", "lerp_", "item", "tolist", "backward"}


def install(value_infos: dict[int, ValueInfo]) -> None:
    looks: Counter[int] = Counter()

    def saw(number: int, value: Any) -> Any:
        looks[number] += 1
        if looks[number] <= _MAX_LOOKS and not torch.compiler.is_compiling():
            try:
                if number not in value_infos:
                    value_infos[number] = _describe(value)
                value_infos[number].varies |= _name_of(value) != value_infos[number].name
            except Exception:
                value_infos[number] = ValueInfo("other", "", varies=True)
        return value

    vars(builtins)[SURVEYOR] = saw


def _name_of(value: Any) -> str:
    named = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    return f"{getattr(named, '__module__', None)}.{named.__name__}"


def _describe(value: Any) -> ValueInfo:
    info = ValueInfo("other", _name_of(value))
    if isinstance(value, nn.DataParallel):
        _describe_wrapper(value, info)
    elif isinstance(value, nn.Module):
        info.kind = "module"
        info.reduction = value.reduction if isinstance(value, nn.modules.loss._Loss) else None
        info.depends_on_split = any(isinstance(part, _DEPEND_ON_SPLIT) for part in value.modules())
        _describe_code([part.forward for part in value.modules()], info)
        info.does_more |= _has_hooks(value)
        children = {name: part for name, part in value.named_children() if type(part).__module__ == _TORCHS_CRITERIA}
        info.criteria = {name: _describe(part) for name, part in children.items()}
        held = vars(value) | value._buffers | value._parameters
        info.settings = {name: _literal(setting) for name, setting in held.items() if not name.startswith("_")}
    elif inspect.ismodule(value):
        info.kind = "library"
    elif callable(value):
        info.kind = "callable"
        _describe_code([value], info)
    elif _is_plain(value):
        info.kind, info.literal = "plain", _literal(value)
    else:
        _describe_tensors(value, info)
    return info


def _literal(value: Any) -> str:
    is_finite = type(value) is float and math.isfinite(value)
    text = ascii(value) if value is None or type(value) in (bool, int, str) or is_finite else ""
    return text if len(text) <= _MAX_LITERAL else ""


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return len(value) < 100 and all(map(_is_plain, value))
    return value is None or isinstance(value, numbers.Number | str | torch.dtype | torch.device)


def _describe_tensors(value: Any, info: ValueInfo) -> None:
    if isinstance(value, torch.Tensor):
        info.kind, info.shape, info.device = "tensor", shape_of(value), gpu_of(value)
        info.requires_grad = value.requires_grad
    for path, tensor in itertools.islice(tensors_in(value), _MAX_TENSORS):
        if tensor.grad_fn is not None and tensor.numel() <= _MAX_GPUS:
            info.reductions[path] = reductions_of(tensor.grad_fn)
            info.compares_samples |= tensor.dim() == 0 and multiplies_results(tensor.grad_fn)


def _describe_wrapper(wrapper: nn.DataParallel[nn.Module], info: ValueInfo) -> None:
    info.kind, info.device = "wrapper", next(iter(wrapper.device_ids), None)
    _describe_code([wrapper.module.forward], info)
    below = itertools.takewhile(lambda kind: kind is not nn.DataParallel, type(wrapper).__mro__)
    info.does_more = _has_hooks(wrapper) or any(name in vars(kind) for kind in below for name in _WRAPPERS_WORK)
    info.attributes = sorted(
        {name for part in wrapper.modules() for name in _attributes(part) if isinstance(name, str)}
    )


def _attributes(module: nn.Module) -> Iterator[object]:
    """Yield the names by which a script can change what the module computes, also where a library's code reads them."""
    for kind in itertools.takewhile(lambda kind: kind is not nn.Module, type(module).__mro__):
        yield from vars(kind)
    for name, value in vars(module).items():
        yield name
        # Submodules, buffers and parameters are kept in dicts.
        yield from value if isinstance(value, dict) else getattr(value, "__dict__", ())


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _describe_code(functions: list[Any], info: ValueInfo) -> None:
    seen: set[CodeType] = set()
    for code in (code for function in functions for code in _users_code(function, seen)):
        info.code_at = info.code_at or frames.first_user_site([(code.co_filename, code.co_firstlineno)])
        stores = any(instruction.opname in _STORES for instruction in dis.get_instructions(code))
        info.does_more |= stores or not _EFFECTS.isdisjoint(code.co_names) or _appends_outside(code)
    if not any(_users_code(functions[0], set())):
        info.code_at = None


def _appends_outside(code: CodeType) -> bool:
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(use.argval == "append" and "FAST" not in owner.opname for owner, use in pairs)


def _users_code(function: Any, seen: set[CodeType]) -> Iterator[CodeType]:
    """Yield a function's own code, and that of the user's functions and methods which it names."""
    owner = getattr(function, "__self__", None)
    function = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    if not inspect.isroutine(function) and not inspect.isclass(function):
        owner, function = function, function.__call__
    code = getattr(function, "__code__", None)
    if code is None or code in seen or frames.user_file(code.co_filename) is None:
        return
    seen.add(code)
    yield code
    for name in code.co_names:
        for named in (function.__globals__.get(name), inspect.getattr_static(owner, name, None)):
            if inspect.isfunction(named):
                yield from _users_code(named, seen)
