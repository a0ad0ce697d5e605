"""Backward passes, and the part of each that belongs to a loss computed on gathered outputs."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parallel._functions import Gather

from dpdoctor.backends.tensors import tensors_in
from dpdoctor.compat.patch import wrap
from dpdoctor.strategies.dp.hooks.calls import Gathered
from dpdoctor.tracker.ledger import SAVED_BY_LOSS
from dpdoctor.tracker.session import Activity, Session
from dpdoctor.tracker.watchers.base import Watcher
from dpdoctor.tracker.watchers.loss_graph import LossGraph
from dpdoctor.tracker.watchers.modules import Modules
from dpdoctor.tracker.watchers.validation import Validation


class _BackwardPasses(Watcher):
    def __init__(self, session: Session, gathered: Gathered, modules: Modules) -> None:
        super().__init__(session)
        self._gathered, self._modules = gathered, modules
        self._loss: Activity | None = None
        self._outputs_to_reach = 0

    def trained(self) -> None:
        self._leave_loss()
        self._session.afterwards("other")
        self._modules.recognise_gradients()

    def enter_loss(self, roots: Any) -> None:
        if not self._gathered:
            return
        graph = LossGraph([root.grad_fn for _, root in tensors_in(roots)], self._gathered.keys())
        for node in graph.outputs:
            graph.describe(node, self._gathered[node][1])
        reached = [self._gathered[node] for node in graph.outputs]
        if reached and not any(output.feeds_parameters for _, output in reached):
            self._session.recognise(graph.saved_tensors(), SAVED_BY_LOSS)
            self._outputs_to_reach = len(reached)
            self._loss = self._session.enter("loss-backward", call=max(call.id for call, _ in reached))

    def note_fed(self, inputs: Any) -> None:
        """A frozen network leaves no weights in the graph, so what it is given is noted as it is called."""
        if self._gathered:
            for node in LossGraph([x.grad_fn for _, x in tensors_in(inputs)], self._gathered.keys()).outputs:
                self._gathered[node][1].feeds_parameters = True

    def _leave_loss(self) -> None:
        loss, self._loss = self._loss, None
        if loss is not None:
            self._session.leave(loss)

    def reach_output(self, node: Any) -> int | None:
        """Returns the call that made the output."""
        call, output = self._gathered.get(node, (None, None))
        if call is None or output is None:
            return None
        output.got_gradient = True
        self._outputs_to_reach -= 1
        if self._outputs_to_reach <= 0:
            self._leave_loss()
        return call.id


def watch(session: Session, gathered: Gathered, modules: Modules, validation: Validation) -> None:
    passes = _BackwardPasses(session, gathered, modules)
    modules.direct_calls.on_inputs.append(passes.note_fed)
    reach_point, note_training = session.shielded(session.reach_point), session.shielded(session.turns.note_training)

    def run(original: Any, roots: Any, args: Any, kwargs: Any, trains: bool) -> Any:
        # Checkpointing and gradient penalties start passes of their own, inside other phases.
        if not session.active or session.within("apply", "backward", "forward"):
            return original(roots, *args, **kwargs)
        if trains:
            reach_point()
            note_training()
        with session.phase("backward"):
            if trains:
                passes.enter_loss(roots)
            try:
                return original(roots, *args, **kwargs)
            finally:
                if trains:
                    passes.trained()

    # `Tensor.backward` ends up here too.
    @wrap(torch.autograd, "backward")
    def backward(original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return run(original, tensors, args, kwargs, trains=True)
        finally:
            validation.backward_ran()

    # Beside an optimizer this is a penalty or an attack. With none, it is how the script trains.
    @wrap(torch.autograd, "grad")
    def grad(original: Any, /, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        return run(original, outputs, args, kwargs, trains=not session.trace.optimizers)

    # Here the loss's part of the pass ends, and an output proves to have been needed.
    @wrap(Gather, "backward")
    def split_gradient(original: Any, node: Any, *gradients: Any) -> Any:
        with session.phase("gather-backward", passes.reach_output(node)):
            return original(node, *gradients)
