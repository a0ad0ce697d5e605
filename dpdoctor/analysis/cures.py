"""What the usual cures do to a timeline."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import pandas as pd

from dpdoctor.analysis.timeline import NEVER, Blocks, Change, freed_by, joined, scaled
from dpdoctor.analysis.usage import Usage, gathered_rows, shares
from dpdoctor.record.trace import Call, Transfer

_OPTIMIZER = ["optimizer-state", "optimizer-temporary"]
_WORK = ("apply", "forward", "backward", "optimizer")


def loss_outputs(call: Call) -> list[Transfer]:
    """The outputs that go straight into a loss, with no further layer and no other wrapper between."""
    return [
        output
        for output in call.outputs
        if output.got_gradient and output.loss_ops and not output.feeds_parameters and output.device is not None
    ]


def loss_rows(blocks: Blocks, usage: Usage, call: Call) -> tuple[pd.Series[bool], pd.Series[bool]]:
    """This call's gathered outputs; and its loss's targets, temporaries and gradients.

    What the script keeps for later steps is not the loss's doing, and moving the loss would not free it.
    """
    outputs = loss_outputs(call)
    here = usage.rows(blocks, outputs[0].device) & (blocks["step"] == call.step)
    passing = blocks["died"] <= usage.end_of_step(call.step + 1)
    of_call = here & (blocks["call"] == call.id)
    gathered = gathered_rows(blocks, usage, call, outputs)
    lasting = (blocks["category"] == "workspace") & (blocks["died"] == NEVER)
    working = of_call & blocks["phase"].isin(["loss", "loss-backward"]) & ~lasting
    targets = here & blocks["saved_by_loss"] & blocks["uploaded"] & (blocks["category"] == "loss")
    return gathered & passing & (not _keeps_outputs(blocks, usage)), (working | targets) & passing


def _keeps_outputs(blocks: Blocks, usage: Usage) -> bool:
    first = next(filter(loss_outputs, usage.calls))
    made = gathered_rows(blocks, usage, first, loss_outputs(first))
    return bool((made & (blocks["died"] > usage.end_of_step(first.step + 1))).any())


def loss_inside(usage: Usage) -> Change:
    """Each replica computes the loss of its own chunk, and nothing large is gathered."""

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
    """`output_device`: the same blocks, on another GPU."""

    def change(blocks: Blocks) -> Blocks:
        for call in filter(loss_outputs, usage.calls):
            gathered, loss = loss_rows(blocks, usage, call)
            sent = usage.rows(blocks, device) & (blocks["call"] == call.id) & (blocks["phase"] == "gather-backward")
            former = loss_outputs(call)[0].device or 0
            blocks = blocks.assign(device=blocks["device"].mask(gathered | loss, device).mask(sent, former))
        return blocks

    return change


def uploaded_inputs(blocks: Blocks, usage: Usage, call: Call) -> list[tuple[Transfer, int]]:
    """Each input that came to a GPU just to be split, with the label of its block's row."""
    scatter = usage.spans("scatter", call)
    if not scatter:
        return []
    start = scatter[0].start
    fresh = (blocks["born"] < start) & (blocks["died"] > start) & (blocks["step"] >= call.step - 1)
    candidates = blocks[
        usage.rows(blocks) & fresh & (blocks["category"] == "input") & ~blocks["saved_by_loss"]
        & (blocks["died"] <= usage.end_of_step(call.step + 1))
    ].sort_values("born", ascending=False)  # fmt: skip
    found: list[tuple[Transfer, int]] = []
    for tensor in call.inputs:
        matches = candidates.index[(candidates["device"] == tensor.device) & (candidates["requested"] == tensor.bytes)]
        unused = [label for label in matches if label not in [taken for _, taken in found]]
        if unused and not tensor.requires_grad and _could_be_on_the_host(blocks, usage, call, unused[0]):
            found.append((tensor, unused[0]))
    return found


def preparation(blocks: Blocks, usage: Usage, call: Call) -> pd.Series[bool]:
    """What the script made for this call since the last pass or update, and let go of before the call."""
    start = usage.spans("scatter", call)[0].start
    since = max((span.end for span in usage.trace.spans if span.end <= start and span.phase in _WORK), default=0)
    made = usage.rows(blocks) & (blocks["born"] > since) & (blocks["died"] < start)
    return made & blocks["category"].isin(["input", "other"])


def _could_be_on_the_host(blocks: Blocks, usage: Usage, call: Call, label: int) -> bool:
    """It was uploaded, converted from an upload, or made from nothing; not computed from what the GPU must hold."""
    row = blocks.loc[label]
    if row["uploaded"]:
        return True
    # A data set that is kept on the GPU is at least as large as a batch of it.
    least = (blocks["step"] == 0).map({True: row["size"], False: row["size"] / 8})
    sources = blocks[
        usage.rows(blocks) & (blocks["device"] == row["device"]) & (blocks["size"] >= least)
        & (blocks["born"] < row["born"]) & (blocks["died"] > row["born"]) & ~preparation(blocks, usage, call)
        & blocks["category"].isin(["input", "other", "checkpoint"])
        & ((blocks["line"] != row["line"]) | (blocks["file"] != row["file"]))
    ]  # fmt: skip
    return row["phase"] != "loss" and sources.empty


def inputs_from_host(usage: Usage, lines: set[tuple[str, int]] | None = None) -> Change:
    """Scatter copies each chunk from the host, and a chunk goes when the others on other GPUs do."""

    def change(blocks: Blocks) -> Blocks:
        blocks = blocks.copy()
        for call in usage.calls:
            for tensor, label in uploaded_inputs(blocks, usage, call):
                row = blocks.loc[label]
                if lines is not None and (row["file"], row["line"]) not in lines:
                    continue
                chunks = blocks[usage.rows(blocks) & (blocks["call"] == call.id) & (blocks["phase"] == "scatter")]
                twins = chunks[chunks["requested"].isin([round(tensor.bytes * s) for s in shares(tensor).values()])]
                if not row["uploaded"]:
                    blocks.loc[preparation(blocks, usage, call), "size"] = 0.0
                blocks.loc[label, "size"] = row["size"] * shares(tensor).get(tensor.device or 0, 0.0)
                if len(twins):
                    blocks.loc[label, ["born", "died"]] = [twins["born"].min(), twins["died"].max()]
                    blocks.loc[label, "phase"], blocks.loc[label, "call"] = "scatter", call.id
        return blocks

    return change


def optimizer_scaled(usage: Usage, factor: float) -> Change:
    return lambda blocks: scaled(blocks, usage.rows(blocks) & blocks["category"].isin(_OPTIMIZER), factor)


def largest_shard(parameter_sizes: Sequence[int], ranks: int) -> float:
    """ZeRO deals out whole parameters, largest first, each to the rank that has least."""
    loads = [0] * ranks
    for size in sorted(parameter_sizes, reverse=True):
        heapq.heapreplace(loads, loads[0] + size)
    return max(loads) / max(sum(loads), 1)


def as_ddp(all_usages: Sequence[Usage], settled: bool = False) -> Change:
    """DDP with `gradient_as_bucket_view`: every rank runs what the first GPU ran, on its own chunk.

    `settled` leaves out the second set of buckets that only the second step has.
    """
    first = all_usages[0]

    def change(blocks: Blocks) -> Blocks:
        for usage in all_usages:
            blocks = inputs_from_host(usage)(loss_inside(usage)(blocks))
        rank = blocks[first.rows(blocks, first.home) & ~blocks["phase"].isin(["replicate", "reduce", "gather"])]
        # A gradient is copied into its bucket as soon as it is made.
        rank = freed_by(rank, rank["category"] == "replica-gradient", rank["born"] + 1.5)
        buckets = sum(usage.trainable_bytes for usage in all_usages)
        bucket = rank.iloc[:1].assign(size=float(buckets), born=0.0, died=NEVER, category="ddp-bucket", call=-1)
        # NCCL holds the first step's bucket until the second step's gradients begin to arrive.
        second = rank[rank["step"] == min(2, rank["step"].max())]
        start = second.loc[second["phase"] == "apply", "born"].min()
        end = second.loc[second["category"] == "replica-gradient", "born"].min() + 0.5
        rank = joined(rank, bucket, *([] if settled else [bucket.assign(born=start, died=end)]))
        devices = first.typical.devices
        others = blocks[~(first.rows(blocks) & blocks["device"].isin(devices))]
        return joined(others, *(rank.assign(device=device) for device in devices))

    return change
