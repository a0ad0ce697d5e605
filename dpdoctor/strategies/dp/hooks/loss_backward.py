"""The part of a backward pass that belongs to a loss computed on gathered outputs."""

from __future__ import annotations

from typing import Any

from torch.nn.parallel._functions import Gather

from dpdoctor.backends.tensors import tensors_in
from dpdoctor.compat.patch import wrap
from dpdoctor.strategies.dp.hooks.calls import Gathered
from dpdoctor.tracker.allocations import SAVED_BY_LOSS
from dpdoctor.tracker.session import Activity, Session
from dpdoctor.tracker.watchers import Watchers
from dpdoctor.tracker.watchers.base import Watcher
from dpdoctor.tracker.watchers.loss_graph import LossGraph


class _LossPasses(Watcher):
    in_light_steps = ()

    def __init__(self, session: Session, gathered: Gathered) -> None:
        super().__init__(session)
        self._gathered = gathered
        self._loss: Activity | None = None
        self._outputs_to_reach = 0

    def enter_loss(self, roots: Any) -> None:
        if not self._gathered:
            return
        graph = LossGraph([root.grad_fn for _, root in tensors_in(roots)], self._gathered.keys())
        for node in graph.outputs:
            graph.describe(node, self._gathered[node][1])
        reached = [self._gathered[node] for node in graph.outputs]
        if reached and not any(output.feeds_parameters for _, output in reached):
            self._session.tag(graph.saved_tensors(), SAVED_BY_LOSS)
            self._outputs_to_reach = len(reached)
            self._loss = self._session.enter("loss-backward", call=max(call.id for call, _ in reached))

    def note_fed(self, inputs: Any) -> None:
        """A frozen network leaves no weights in the graph, so what it is given is noted as it is called."""
        if self._gathered:
            for node in LossGraph([x.grad_fn for _, x in tensors_in(inputs)], self._gathered.keys()).outputs:
                self._gathered[node][1].feeds_parameters = True

    def leave_loss(self) -> None:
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
            self.leave_loss()
        return call.id


def watch(watchers: Watchers, gathered: Gathered) -> None:
    session = watchers.session
    passes = _LossPasses(session, gathered)
    watchers.modules.direct_calls.on_inputs.append(passes.note_fed)
    watchers.backward.before.append(passes.enter_loss)
    watchers.backward.after.append(passes.leave_loss)

    # Here the loss's part of the pass ends, and an output proves to have been needed.
    @wrap(Gather, "backward")
    def split_gradient(original: Any, node: Any, *gradients: Any) -> Any:
        if session.is_light():
            return original(node, *gradients)
        with session.phase("gather-backward", passes.reach_output(node)):
            return original(node, *gradients)
