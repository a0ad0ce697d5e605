"""Loads the Python wrapper that Inductor generates, with its kernels left out.

The wrapper allocates, reuses and frees every buffer of a graph, and calls cuBLAS and cuDNN through ordinary ops.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from dpdoctor.backends.simulated.facade.placement import translate
from dpdoctor.backends.simulated.kernels.work import launch
from dpdoctor.backends.simulated.machine import machine
from dpdoctor.backends.simulated.tensors import CPU, is_virtual, new_tensor, span_of

_FILE = "<Inductor's wrapper>"


class _Kernel:
    """A generated kernel. It takes the time to read and write its arguments, and computes nothing."""

    def __init__(self, name: str) -> None:
        # Inductor begins a name with the kind of kernel, as in `triton_red_fused_mean_0`.
        self._kind = "_".join(name.split("_")[:2])

    def run(self, *args: Any, **options: Any) -> None:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor) and is_virtual(arg)]
        if tensors:
            launch(tensors[0].get_device(), tensors, self._kind)

    __call__ = run


def define_kernel(kernel_name: str, *source: Any, **options: Any) -> str:
    """Return the wrapper's line that defines a kernel."""
    return f"\n{kernel_name} = kernel_left_out({kernel_name!r})\n"


def load_template(code: str, *args: Any, **options: Any) -> SimpleNamespace:
    """Stand in for the module of a template, such as flex attention's. Inductor loads it in order to time it."""
    return SimpleNamespace(__file__=_FILE, key=str(hash(code)))


def _allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return new_tensor(machine.thread.device, shape, dtype, strides)


def _allocate_on_host(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return zeros, since no kernel will fill the buffer and an op may use it as indices."""
    return torch.zeros(span_of(shape, strides), dtype=dtype, device=CPU).as_strided(shape, strides).detach()


_STAND_INS: dict[str, Any] = {
    "AsyncCompile": lambda: SimpleNamespace(wait=lambda scope: None),
    "kernel_left_out": _Kernel,
    "device": lambda *args, **kwargs: translate(torch.device(*args, **kwargs)),
    "empty_strided_cuda": _allocate,
    "empty_strided_cpu": _allocate_on_host,
    "empty_strided_cpu_pinned": _allocate_on_host,
    "get_raw_stream": lambda device: 0,
}


def _is_needed(alias: ast.alias, module: str | None) -> bool:
    return (alias.asname or alias.name) not in _STAND_INS and "triton" not in (module or alias.name)


def _without_definitions(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Drop the imports of Triton, and the statements that would bind a name of `_STAND_INS`."""
    kept = []
    for statement in statements:
        match statement:
            case ast.Import() | ast.ImportFrom():
                module = getattr(statement, "module", None)
                statement.names = [alias for alias in statement.names if _is_needed(alias, module)]
                if not statement.names:
                    continue
            case ast.Assign(targets=[ast.Name(id=name)]) if name in _STAND_INS:
                continue
        kept.append(statement)
    return kept


def load(graph: Any, code: Any) -> ModuleType:
    """Return the module for a `GraphLowering`'s wrapper. Nothing is compiled or written."""
    if graph.save_output_code is not None:
        type(graph).save_output_code(code.value)
    tree = ast.parse(code.value)
    tree.body = _without_definitions(tree.body)
    module = ModuleType("inductor_wrapper")
    module.__file__ = _FILE
    constants = {**graph.constants, **graph.torchbind_constants, **getattr(graph, "opaque_value_type_classes", {})}
    vars(module).update(_STAND_INS, **constants)
    exec(compile(tree, module.__file__, "exec", dont_inherit=True), vars(module))
    graph.cache_key, graph.cache_path, graph.cache_linemap = "", "", []
    return module
