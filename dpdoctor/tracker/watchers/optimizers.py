"""Records each optimizer's steps and the state that it keeps."""

from __future__ import annotations

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from dpdoctor.backends.tensors import size_of, tensors_in
from dpdoctor.compat import frames
from dpdoctor.compat.patch import replace, wrap
from dpdoctor.record import trace
from dpdoctor.record.observations import Clearing
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.step_detector import OptimizerProgress
from dpdoctor.tracker.watchers.base import Watcher, after_init
from dpdoctor.tracker.watchers.offload import host_memory_of

_MAX_RECORDS = 100


class Optimizers(Watcher):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._records: weakref.WeakKeyDictionary[Optimizer, trace.Optimizer] = weakref.WeakKeyDictionary()
        # The most parameters that each has updated, and the step in which it first did.
        self._most_updated: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]] = weakref.WeakKeyDictionary()
        # Shielded functions that are given each optimizer that steps.
        self.before_step: list[Callable[[Optimizer], None]] = []
        self.after_step: list[Callable[[Optimizer], None]] = []

    def alive(self) -> list[Optimizer]:
        return list(self._records)

    def built(self, optimizer: Optimizer) -> None:
        self._record_of(optimizer)

    def _record_of(self, optimizer: Optimizer) -> trace.Optimizer:
        if optimizer not in self._records:
            record = trace.Optimizer(type(optimizer).__name__, frames.user_site(), delegates=False)
            self._records[optimizer] = record
            if len(self._session.trace.optimizers) < _MAX_RECORDS:
                self._session.trace.optimizers.append(record)
                self._note_frameworks()
        return self._records[optimizer]

    def _note_frameworks(self) -> None:
        self._session.trace.frameworks = sorted({*self._session.trace.frameworks, *_packages_on_stack()})

    def stepped(self, optimizer: Optimizer) -> None:
        self._session.afterwards("other")
        record = self._record_of(optimizer)
        record.steps += 1
        if len(record.first_updates) < 2 and self._session.step not in (0, *record.first_updates):
            record.first_updates.append(self._session.step)
        record.step_site = record.step_site or frames.user_site()
        if record.steps == 1 and self._session.backend.started:
            state = getattr(optimizer, "state", {}).values()
            record.host_bytes, record.pinned_bytes = host_memory_of(parameters_of(optimizer), state)
        if not self._session.timed:
            updated = sum(parameter.grad is not None for parameter in parameters_of(optimizer))
            if updated > self._most_updated.get(optimizer, (0, 0))[0]:
                self._most_updated[optimizer] = updated, self._session.step
        if record.steps == 1:
            self._note_frameworks()
            # The optimizer may be gone before the step ends.
            self.tag_state()
            for other, its_record in list(self._records.items()):
                if not its_record.steps and getattr(other, "param_groups", None) is optimizer.param_groups:
                    its_record.delegates = True

    def cleared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note a call of `zero_grad` with these arguments, of which the first is its object."""
        key = frames.user_site(), bool(args[1] if len(args) > 1 else kwargs.get("set_to_none", True))
        known = self._session.trace.observations.clearings
        record = next((found for found in known if (found.site, found.sets_to_none) == key), None)
        if record is None:
            known.append(record := Clearing(*key))
        record.calls += 1
        record.late_calls += self._session.current.phase == "loss"

    def progress(self) -> Iterator[OptimizerProgress]:
        for optimizer, record in list(self._records.items()):
            parameters = [parameter for parameter in parameters_of(optimizer) if parameter.is_cuda]
            if parameters:
                in_use = record.steps > 0 or any(parameter.grad is not None for parameter in parameters)
                yield OptimizerProgress(record.steps, in_use, self._most_updated.get(optimizer, (0, 0))[1])

    def tag_state(self) -> None:
        for optimizer, record in list(self._records.items()):
            parameters = [p for p in parameters_of(optimizer) if not torch.nn.parameter.is_lazy(p)]
            state = [t for entry in getattr(optimizer, "state", {}).values() for _, t in tensors_in(entry)]
            self._session.tag(state, "optimizer-state")
            self._session.tag(parameters, "parameter")
            record.parameter_sizes = [size_of(parameter) for parameter in parameters if parameter.requires_grad]
            record.state_bytes = sum(size_of(tensor) for tensor in state if tensor.is_cuda)


def _packages_on_stack() -> set[str]:
    """Return the packages that build or step the optimizer for the script, and so run its training loop."""
    packages = {
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for frame, _ in traceback.walk_stack(sys._getframe(1))
        # A package may only define the optimizer's class, as transformers does Adafactor.
        if frames.user_file(frame.f_code.co_filename) is None and frame.f_code.co_name != "__init__"
    }
    return packages - {"torch", "dpdoctor", "__main__", *sys.stdlib_module_names}


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def watch(session: Session) -> Optimizers:
    optimizers = Optimizers(session)
    session.optimizers = optimizers.progress
    session.adopters[Optimizer] = optimizers.built
    session.before_drain.append(optimizers.tag_state)
    check_step_boundary, note_training = (
        session.shielded(session.check_step_boundary),
        session.shielded(session.step_detector.note_training),
    )
    # A run goes on until each optimizer has stepped, so it must be known before its first step.
    wrap(Optimizer, "__init__")(after_init(optimizers.built))

    # Many loops begin their step with this.
    @wrap(Optimizer, "zero_grad")
    def zero_grad(original: Any, /, *args: Any, **kwargs: Any) -> None:
        check_step_boundary()
        optimizers.cleared(args, kwargs)
        original(*args, **kwargs)

    # Some scripts clear the gradients through their model.
    @wrap(torch.nn.Module, "zero_grad")
    def zero_module_grad(original: Any, /, *args: Any, **kwargs: Any) -> None:
        optimizers.cleared(args, kwargs)
        original(*args, **kwargs)

    # Torch passes every optimizer class's `step` through this. Its step hooks miss a step that raises.
    @wrap(Optimizer, "profile_hook_step")
    def watch_steps(original: Any, step: Any) -> Any:
        hooked = original(step)

        @functools.wraps(hooked)
        def take_step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if not session.active or torch.compiler.is_compiling():
                return hooked(optimizer, *args, **kwargs)
            check_step_boundary()
            note_training()
            with session.phase("optimizer"):
                for listen in optimizers.before_step:
                    listen(optimizer)
                result = hooked(optimizer, *args, **kwargs)
                optimizers.stepped(optimizer)
                for listen in optimizers.after_step:
                    listen(optimizer)
                return result

        return take_step

    return optimizers


def watch_existing_classes(base: type[Optimizer]) -> None:
    """Hook the `step` of existing subclasses. Torch wraps it only once, which may have been before the tracker came."""
    for kind in base.__subclasses__():
        step = vars(kind).get("step")
        if step is not None:
            if getattr(step, "hooked", False):
                step = Optimizer.profile_hook_step(step.__wrapped__)
                step.hooked = True  # type: ignore[attr-defined]
            # Also when unchanged, so that it is put back if torch wraps it through our hook.
            replace(kind, "step", step)
        watch_existing_classes(kind)
