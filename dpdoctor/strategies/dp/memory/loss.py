"""Finds the blocks of a loss that is computed on one GPU, and replays the timeline with it computed elsewhere."""

from __future__ import annotations

import pandas as pd

from dpdoctor.analysis.batch import shares
from dpdoctor.analysis.timeline import NEVER, Blocks, Change, freed_by, joined
from dpdoctor.analysis.usage import Usage, gathered_rows
from dpdoctor.record.trace import Call, Transfer
from dpdoctor.strategies.dp.memory.chunks import is_lasting_workspace


def loss_outputs(call: Call) -> list[Transfer]:
    """Return the outputs that go straight into a loss, with no further layer and no other wrapper between."""
    return [
        output
        for output in call.outputs
        if output.got_gradient and output.loss_ops and not output.feeds_parameters and output.device is not None
    ]


def loss_rows(blocks: Blocks, usage: Usage, call: Call) -> tuple[pd.Series[bool], pd.Series[bool]]:
    """Select this call's gathered outputs; and its loss's targets, temporaries and gradients.

    What the script keeps for later steps is not the loss's doing, and moving the loss would not free it.
    """
    outputs = loss_outputs(call)
    here = usage.rows(blocks, outputs[0].device) & (blocks["step"] == call.step)
    passing = blocks["died"] <= usage.end_of_step(call.step + 1)
    of_call = here & (blocks["call"] == call.id)
    gathered = gathered_rows(blocks, usage, call, outputs)
    working = of_call & blocks["phase"].isin(["loss", "loss-backward"]) & ~is_lasting_workspace(blocks)
    targets = here & blocks["saved_by_loss"] & blocks["uploaded"] & (blocks["category"] == "loss")
    return gathered & passing & (not _keeps_outputs(blocks, usage)), (working | targets) & passing


def _keeps_outputs(blocks: Blocks, usage: Usage) -> bool:
    first = next(filter(loss_outputs, usage.calls))
    made = gathered_rows(blocks, usage, first, loss_outputs(first))
    return bool((made & (blocks["died"] > usage.end_of_step(first.step + 1))).any())


def loss_inside(usage: Usage) -> Change:
    """Return the change in which each replica computes the loss of its own chunk, and nothing large is gathered."""

    def change(blocks: Blocks) -> Blocks:
        for call in filter(loss_outputs, usage.calls):
            output = loss_outputs(call)[0]
            gathered, loss = loss_rows(blocks, usage, call)
            handover = min((span.start for span in usage.spans("gather-backward", call)), default=NEVER)
            # A replica's own output takes the gathered one's place, for as long as the loss needs it.
            forward = blocks.loc[loss & (blocks["phase"] == "loss"), "born"]
            own = blocks[gathered].assign(born=forward.min() if len(forward) else handover)
            own = freed_by(own, ~own["saved_by_loss"], forward.max() + 0.5 if len(forward) else handover)
            whole = joined(freed_by(own, own["saved_by_loss"], handover), blocks[loss]).assign(call=-1)
            parts = []
            for device, share in shares(output).items():
                part = whole.assign(device=device, size=whole["size"] * share)
                # Elsewhere, the gradient's copy that Gather sends is on the timeline already.
                parts.append(freed_by(part, (part["phase"] == "loss-backward") & (device != output.device), handover))
            if len(forward):
                # The wrapper holds the chunks until it returns, which is now after the loss.
                chunks = usage.rows(blocks) & (blocks["call"] == call.id) & (blocks["phase"] == "scatter")
                blocks = blocks.assign(died=blocks["died"].mask(chunks, blocks["died"].clip(lower=forward.max() + 0.5)))
            blocks = joined(blocks[~(gathered | loss)], *parts)
        return blocks

    return change


def loss_on(usage: Usage, device: int) -> Change:
    """Return the change that `output_device` makes: the same blocks, on another GPU."""

    def change(blocks: Blocks) -> Blocks:
        for call in filter(loss_outputs, usage.calls):
            gathered, loss = loss_rows(blocks, usage, call)
            sent = usage.rows(blocks, device) & (blocks["call"] == call.id) & (blocks["phase"] == "gather-backward")
            former = loss_outputs(call)[0].device or 0
            blocks = blocks.assign(device=blocks["device"].mask(gathered | loss, device).mask(sent, former))
        return blocks

    return change
