"""Notices whether the script has reached its validation."""

from __future__ import annotations

import torch
from torch import nn

from dpdoctor.tracker.session import Session
from dpdoctor.tracker.watchers.base import Watcher
from dpdoctor.tracker.watchers.loaders import Loaders


class Validation(Watcher):
    """Detects validation. A teacher or a frozen backbone also runs in eval mode, but a backward pass follows it."""

    def __init__(self, session: Session, loaders: Loaders) -> None:
        super().__init__(session)
        self._observations = session.trace.observations
        self._trained: set[int] = set()
        # The step of an evaluating pass that no backward pass has followed yet.
        self._waiting_in: int | None = None
        self._fetched_since_training = self._evaluated_a_batch = False
        loaders.listeners.append(self.fetched)
        session.before_drain.append(self.draining)

    def backward_ran(self) -> None:
        self._settle(self._waiting_in not in (None, self._session.step))
        self._waiting_in = None
        self._fetched_since_training = self._evaluated_a_batch = False

    def module_ran(self, module: nn.Module) -> None:
        if self._observations.validation_seen:
            return
        with_gradients = torch.is_grad_enabled()
        if module.training and with_gradients:
            self._trained.add(id(module))
        elif not self._session.within("data", "backward"):
            self._settle(not module.training and not with_gradients and id(module) in self._trained)
            self._waiting_in = self._waiting_in or self._session.step
            self._evaluated_a_batch = self._fetched_since_training

    def fetched(self, epoch: object, batch: object) -> None:
        self._settle(self._evaluated_a_batch)
        self._fetched_since_training = True

    def draining(self) -> None:
        trace = self._session.trace
        self._settle(self._waiting_in is not None and trace.ending == "finished" and trace.error is None)

    def _settle(self, seen: bool) -> None:
        self._observations.validation_seen |= seen
