"""Records the forward pass of a model that Dynamo has inlined into a compiled function, where no hook runs."""

from __future__ import annotations

import functools
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import nn

from dpdoctor.compat import dynamo
from dpdoctor.compat.imports import when_imported
from dpdoctor.compat.patch import wrap
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers.modules import Modules


def _model_in(output: Any, graph: Any, inputs: list[Any]) -> tuple[weakref.ref[nn.Module], list[int]] | None:
    """Return the largest module that Dynamo met, if the graph calls any, and which inputs are not its state."""
    met = [value for value in output.side_effects.keepalive if isinstance(value, nn.Module)]
    if output.export or not met or not any(node.meta.get("nn_module_stack") for node in graph.graph.nodes):
        return None
    model = max(met, key=lambda module: sum(1 for _ in module.modules()))
    buffers = {id(buffer) for module in met for buffer in module._buffers.values()}
    return weakref.ref(model), [
        place
        for place, value in enumerate(inputs)
        if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter) and id(value) not in buffers
    ]


def watch(session: Session, modules: Modules) -> None:
    def as_forward_pass(compiled: Any, model: weakref.ref[nn.Module], places: list[int]) -> Any:
        @functools.wraps(compiled)
        def run(*inputs: Any) -> Any:
            module, output = model(), None
            if module is None or modules.is_in_call() or not session.is_between_phases:
                return compiled(*inputs)
            modules.begin_call(module, tuple(inputs[place] for place in places))
            try:
                return (output := compiled(*inputs))
            finally:
                modules.finish_call(module, output)

        return run

    def attach(module: ModuleType) -> None:
        # A model that is inlined in a compiled function runs no hook of its own.
        @wrap(module.OutputGraph, "call_user_compiler")
        def compile_graph(original: Any, output: Any, graph: Any, inputs: list[Any], /, *args: Any) -> Any:
            modules.has_compiled = True
            found = session.shielded(_model_in)(output, graph, inputs)
            compiled = original(output, graph, inputs, *args)
            return compiled if found is None else as_forward_pass(compiled, *found)

    dynamo.skip_our_frames()
    when_imported("torch._dynamo.output_graph", attach)
