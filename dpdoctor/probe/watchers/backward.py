"""Backward passes, and the part of each that belongs to a loss computed on gathered outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel._functions import Gather

from dpdoctor.backends.tensors import tensors_in
from dpdoctor.hooks.patch import wrap
from dpdoctor.probe.ledger import SAVED_BY_LOSS
from dpdoctor.probe.session import Activity, Session
from dpdoctor.probe.watchers.loss_graph import LossGraph
from dpdoctor.probe.watchers.modules import Modules
from dpdoctor.probe.watchers.parallel import Gathered


class _BackwardPasses:
    def __init__(self, session: Session, gathered: Gathered, modules: Modules) -> None:
        self._session, self._gathered, self._modules = session, gathered, modules
        self._loss: Activity | None = None
        self._outputs_to_reach = 0

    @contextlib.contextmanager
    def running(self, roots: Any, trains: bool) -> Iterator[None]:
        session = self._session
        # Checkpointing and gradient penalties start passes of their own, inside other phases.
        if not session.active or session.within("apply", "backward", "forward"):
            yield
            return
        if trains:
            session.shielded(session.reach_point)()
            session.turns.note_training()
        with session.phase("backward"):
            if trains:
                session.shielded(self._enter_loss)(roots)
            try:
                yield
            finally:
                self._leave_loss()
                if trains:
                    session.afterwards("other")
                    session.shielded(self._modules.recognise_gradients)()

    def _enter_loss(self, roots: Any) -> None:
        if not self._gathered:
            return
        graph = LossGraph([root.grad_fn for _, root in tensors_in(roots)], self._gathered.keys())
        for node in graph.outputs:
            output = self._gathered[node][1]
            graph.describe(node, output)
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


def watch(session: Session, gathered: Gathered, modules: Modules) -> None:
    passes = _BackwardPasses(session, gathered, modules)
    modules.direct_calls.on_inputs.append(passes.note_fed)

    @wrap(torch.autograd, "backward")
    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with passes.running(tensors, trains=True):
            return original(tensors, *args, **kwargs)

    @wrap(torch.autograd, "grad")
    def grad(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Beside an optimizer this is a penalty or an attack. With none, it is how the script trains.
        with passes.running(outputs, trains=not session.trace.optimizers):
            return original(outputs, *args, **kwargs)

    @wrap(Gather, "backward")
    def split_gradient(original: Any, node: Any, gradient: Any) -> Any:
        with session.phase("gather-backward", session.shielded(passes.reach_output)(node)):
            return original(node, gradient)
