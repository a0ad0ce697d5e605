"""Records backward passes, and reports them to the step detector."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from dpdoctor.compat import dynamo
from dpdoctor.compat.patch import wrap
from dpdoctor.strategies.registry import MODEL_PHASES
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers.modules import Modules


@dataclass
class BackwardListeners:
    """Shielded functions that are called inside each backward pass that trains. `before` are given its roots."""

    before: list[Callable[[Any], None]] = field(default_factory=list)
    after: list[Callable[[], None]] = field(default_factory=list)


def watch(session: Session, listeners: BackwardListeners, modules: Modules) -> None:
    @session.shielded
    def trained() -> None:
        for listen in listeners.after:
            listen()
        session.afterwards("other")
        if not session.light:
            modules.tag_gradients()

    check_step_boundary, note_training = (
        session.shielded(session.check_step_boundary),
        session.shielded(session.step_detector.note_training),
    )

    def run(original: Any, roots: Any, args: Any, kwargs: Any, trains: bool) -> Any:
        # AOTAutograd differentiates a graph while it compiles it.
        if dynamo.is_tracing():
            return original(roots, *args, **kwargs)
        session.note_lines()
        # Checkpointing and gradient penalties start passes of their own, inside other phases.
        if not session.active or session.within("backward", "forward", *MODEL_PHASES):
            return original(roots, *args, **kwargs)
        if trains:
            check_step_boundary()
            note_training()
        with session.phase("backward"):
            for listen in listeners.before if trains else ():
                listen(roots)
            try:
                return original(roots, *args, **kwargs)
            finally:
                if trains:
                    trained()

    # `Tensor.backward` ends up here too.
    @wrap(torch.autograd, "backward")
    def backward(original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return run(original, tensors, args, kwargs, trains=True)

    # Beside an optimizer this is a penalty or an attack. With none, it is how the script trains.
    @wrap(torch.autograd, "grad")
    def grad(original: Any, /, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        return run(original, outputs, args, kwargs, trains=not session.trace.optimizers)
