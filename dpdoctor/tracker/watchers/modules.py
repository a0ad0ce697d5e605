"""Records where modules were built, what they own, and calls to them outside any wrapper."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.utils.hooks import RemovableHandle

from dpdoctor.backends.tensors import first_shapes, size_of
from dpdoctor.compat import frames
from dpdoctor.record.basics import Site
from dpdoctor.strategies.registry import MODEL_PHASES
from dpdoctor.tracker.session import Activity, Session
from dpdoctor.tracker.watchers.base import Watcher
from dpdoctor.tracker.watchers.direct_calls import DirectCalls, has_layers

Observer = Callable[[nn.Module, Any, Any], None]


class Modules(Watcher):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # By id: a module may define its own equality, or have no hash.
        self._known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._roots_called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._sites: dict[int, Site | None] = {}
        self._open_call: tuple[int, Activity] | None = None
        self._hooks: list[RemovableHandle] = []
        self._wrapper_is_training: bool | None = None
        self._wrapper_call_before: int | None = None
        # Dynamo's guards then include the hooks, and removing those would make it compile again.
        self.has_compiled = False
        self.direct_calls = DirectCalls(session)
        # Told of each call that ends outside the replicas. They are shielded.
        self.listeners: list[Observer] = []
        module_hooks.register_module_parameter_registration_hook(self.parameter_made)
        session.before_drain.append(self.tag_state)
        self.hook_script_calls()

    def site_of(self, module: nn.Module) -> Site | None:
        return self._sites.get(id(module)) if id(module) in self._known else None

    def register(self, root: nn.Module) -> None:
        """Register the modules that were not seen being built, such as copied and unpickled ones."""
        for module in root.modules():
            if id(module) not in self._known:
                self._known[id(module)] = module
                self._sites[id(module)] = None

    def tag_state(self) -> None:
        known = list(self._known.values())
        self._sites = {id(module): self._sites.get(id(module)) for module in known}
        self._session.tag((b for module in known for b in module._buffers.values()), "buffer")
        self._session.tag(self._parameters(), "parameter")
        self.tag_gradients()
        parameters = {id(p): p for p in self._parameters() if not nn.parameter.is_lazy(p)}.values()
        trace = self._session.trace
        sequential = (module for module in known if isinstance(module, nn.RNNBase | nn.MultiheadAttention))
        trace.has_time_first_layers = not all(getattr(module, "batch_first", True) for module in sequential)
        trace.parameter_bytes = sum(map(size_of, parameters))
        trace.trainable_bytes = sum(size_of(parameter) for parameter in parameters if parameter.requires_grad)

    def tag_gradients(self) -> None:
        self._session.tag((p.grad for p in self._parameters() if p.is_leaf), "gradient")

    def _parameters(self) -> Iterator[torch.Tensor]:
        for module in list(self._known.values()):
            yield from (parameter for parameter in module._parameters.values() if parameter is not None)

    def parameters(self) -> list[torch.Tensor]:
        """Return the parameters of all known modules."""
        return list(self._parameters())

    def parameter_names(self) -> dict[int, str]:
        """Return a name such as "Linear.weight" for each known parameter, by its id."""
        known = list(self._known.values())
        return {id(p): f"{type(module).__name__}.{name}" for module in known for name, p in module._parameters.items()}

    def take_wrappers_mode(self) -> bool | None:
        """Return whether the wrapper that has just been called is in training mode."""
        training, self._wrapper_is_training = self._wrapper_is_training, None
        return training

    def hook_replicas(self, observer: Observer | None) -> None:
        """Install the hook for running replicas. With no observer there is none, so they take torch's fast path."""
        self._remove_hooks()
        if observer is not None:
            self._hooks = [module_hooks.register_module_forward_hook(observer)]

    def hook_script_calls(self) -> None:
        def before_call(module: nn.Module, args: Any) -> None:
            if not torch.compiler.is_compiling() and self._open_call is None:
                self.begin_call(module, args)

        def after_call(module: nn.Module, args: Any, output: Any) -> None:
            if torch.compiler.is_compiling():
                return
            if self._open_call and self._open_call[0] == id(module):
                self.finish_call(module, output)
            for listen in () if self._session.light else self.listeners:
                listen(module, args, output)

        self._remove_hooks()
        self._hooks = [
            module_hooks.register_module_forward_pre_hook(before_call),
            module_hooks.register_module_forward_hook(after_call, always_call=True),
        ]

    def _remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _unhook_until_end_of(self, root: nn.Module) -> None:
        """Leave only a hook on the root, so that the modules inside it take torch's fast path."""

        def after_call(module: nn.Module, args: Any, output: Any) -> None:
            hook.remove()
            self.hook_script_calls()
            self.finish_call(module, output)

        # A scripted module refuses the method, though it runs the hook.
        hook = nn.Module.register_forward_hook(root, after_call, always_call=True)
        self._remove_hooks()

    def parameter_made(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if id(module) not in self._known:
            self._known[id(module)] = module
            self._sites[id(module)] = frames.user_site()
            # A variable such as `model` may hold a class.
            self._session.note_lines()

    def is_in_call(self) -> bool:
        return self._open_call is not None

    def finish_call(self, module: nn.Module, output: Any) -> None:
        if self._open_call and self._open_call[0] == id(module):
            activity, self._open_call = self._open_call[1], None
            self.end_call(activity, output)
            self._session.leave(activity)

    def end_call(self, activity: Activity, output: Any) -> None:
        self.direct_calls.ended(activity.call, output)
        # If a wrapper inside the module ran, the loss may be working on that one's output.
        calls = self._session.calls
        is_wrappers = calls and calls[-1].id != self._wrapper_call_before
        self._session.afterwards("loss", calls[-1].id if is_wrappers else activity.call)

    def begin_call(self, module: nn.Module, args: Any) -> None:
        session = self._session
        session.note_lines()
        if session.within("data", "backward", *MODEL_PHASES):
            return
        if isinstance(module, self.direct_calls.wrapper_classes):
            self._wrapper_is_training = module.training
            session.note_batch(args)
            return
        # Losses and transforms are modules too, but have no parameters, or only a learned scale.
        if threading.get_ident() != session.driver_thread or next(module.parameters(), None) is None:
            return
        if session.current.phase == "loss" and not has_layers(module):
            return
        session.check_step_boundary()
        session.note_batch(args)
        if session.light:
            self._open_call = id(module), session.enter("forward")
            if not self.has_compiled:
                self._unhook_until_end_of(module)
            return
        if not session.timed and id(module) not in self._roots_called:
            self._roots_called[id(module)] = module
            self.register(module)
        self._wrapper_call_before = session.calls[-1].id if session.calls else None
        self._open_call = id(module), session.enter("forward", call=self.direct_calls.began(module, args))
        session.span.batch = first_shapes(args)
