"""Gives each block a category, from what it was seen to be or else from the phase that made it."""

from __future__ import annotations

from dpdoctor.record.trace import Block
from dpdoctor.strategies.registry import MODEL_PHASES, PHASES

_BY_PHASE = {
    "data": "input",
    "forward": "activation",
    "loss": "loss",
    "backward": "backward-temporary",
    "optimizer": "optimizer-temporary",
    "checkpoint": "checkpoint",
    **{name: phase.category for name, phase in PHASES.items()},
}
_KERNEL_PHASES = (*MODEL_PHASES, "forward", "backward")


def category_of(block: Block) -> str:
    if block.role == "scratch":
        # On a real GPU this is all that is known of a workspace: nothing else was made while it lived.
        if block.phase in _KERNEL_PHASES:
            return "workspace"
    elif block.role is not None and block.role != "peer-copy":
        return block.role
    if block.uploaded and block.step > 0 and block.phase in ("other", "loss"):
        return "loss" if block.saved_by_loss or block.phase == "loss" else "input"
    return _BY_PHASE.get(block.phase, "other")
