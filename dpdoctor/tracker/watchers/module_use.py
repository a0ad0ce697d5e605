"""Records training that runs a wrapped module without its wrapper."""

from __future__ import annotations

import sys
import traceback
import weakref
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import nn

from dpdoctor.backends.tensors import shape_of, tensors_in
from dpdoctor.compat import frames
from dpdoctor.record.basics import Site
from dpdoctor.record.observations import DirectUse
from dpdoctor.record.trace import Wrapper
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers.base import Watcher
from dpdoctor.tracker.watchers.loss_graph import lasting_node
from dpdoctor.tracker.watchers.modules import Modules
from dpdoctor.tracker.watchers.wrappers import Wrappers


@dataclass(eq=False)
class _Wrapped:
    record: Wrapper
    root: weakref.ref[nn.Module]
    use: DirectUse
    # The last steps in which the wrapper was called for training, and in which the module was trained without it.
    called_in: int = -1
    bypassed_in: int = -1
    parts: weakref.WeakValueDictionary[int, nn.Module] = field(default_factory=weakref.WeakValueDictionary)


class ModuleUse(Watcher):
    def __init__(self, session: Session, wrappers: Wrappers, modules: Modules) -> None:
        super().__init__(session)
        self._wrapped: dict[int, _Wrapped] = {}
        wrappers.listeners.append(self.built)
        modules.listeners.append(self.module_ran)

    def wrapper_called(self, root: nn.Module) -> None:
        if id(root) in self._wrapped and torch.is_grad_enabled():
            # The GPUs of a wrapper around the whole model do not idle while a part of it is split.
            around = (each for each in self._wrapped.values() if "Distributed" not in each.record.kind)
            for wrapped in (self._wrapped[id(root)], *(each for each in around if id(root) in each.parts)):
                wrapped.called_in = self._session.step

    def built(self, root: nn.Module, record: Wrapper, replicas: int) -> None:
        if replicas > 1:
            self._wrapped = {key: known for key, known in self._wrapped.items() if known.root() is not None}
            wrapped = self._wrapped[id(root)] = _Wrapped(record, weakref.ref(root), DirectUse(record.id, None))
            wrapped.parts.update({id(part): part for part in root.modules()})

    def unwrapped(self, root: object, by: str | None) -> None:
        if id(root) in self._wrapped and not str(by).startswith(("torch.", "dpdoctor.")):
            self._wrapped[id(root)].use.through_wrapper = True

    def module_ran(self, module: nn.Module, args: Any, output: Any) -> None:
        step = self._session.step
        if not torch.is_grad_enabled() or all(wrapped.called_in == step for wrapped in self._wrapped.values()):
            return
        owners = [wrapped for wrapped in self._wrapped.values() if id(module) in wrapped.parts]
        if owners and all(owner.called_in != step for owner in owners) and not self._session.within("backward"):
            self._follow(owners[-1], args, output)

    def _follow(self, wrapped: _Wrapped, args: Any, output: Any) -> None:
        """Record a direct use of the module once a backward pass reaches its output. Only then is it training."""
        result = next((tensor for _, tensor in tensors_in(output) if tensor.grad_fn is not None), None)
        root, use, step = wrapped.root(), wrapped.use, self._session.step
        if result is None or root is None or wrapped.bypassed_in == step:
            return
        # The latest of the first two steps, for the first may be a one-off.
        site = _calling_site(root) if use.steps < 2 and not self._session.timed else None
        shape = next((shape_of(tensor) for _, tensor in tensors_in(args) if not tensor.is_nested), None)

        def reached(gradients: Any) -> None:
            if wrapped.called_in == step:
                return
            # Backward reaches the first layer last, and its input is the batch.
            use.site, use.shape = site or use.site, shape or use.shape
            if wrapped.bypassed_in != step:
                wrapped.bypassed_in, use.steps = step, use.steps + 1
                if use.steps == 1:
                    self._session.trace.observations.direct_uses.append(use)

        node = lasting_node(result)
        if node is not None:
            node.register_prehook(self._session.shielded(reached))


def _calling_site(root: nn.Module) -> Site | None:
    """Return the user's line that called into the module, whichever of its methods it called."""
    kinds = {kind for part in {type(part) for part in root.modules()} for kind in part.__mro__} - {nn.Module}
    codes = {member.__code__ for kind in kinds for member in vars(kind).values() if isinstance(member, FunctionType)}
    # Not this frame: a list that it holds and that holds it would keep every caller's tensors alive.
    stack = list(traceback.walk_stack(sys._getframe(1)))
    outermost = max((depth for depth, (frame, _) in enumerate(stack) if frame.f_code in codes), default=0)
    return frames.first_user_site((frame.f_code.co_filename, line) for frame, line in stack[outermost + 1 :])
