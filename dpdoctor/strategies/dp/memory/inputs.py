"""Finds inputs that come to a GPU only to be split, and replays the timeline with them left on the host."""

from __future__ import annotations

import pandas as pd

from dpdoctor.analysis.batch import shares
from dpdoctor.analysis.timeline import NEVER, Blocks, Change
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.trace import Call, Transfer

_WORK = ("apply", "forward", "backward", "optimizer")
_LIKENESS = ["device", "requested", "file", "line"]


def uploaded_inputs(blocks: Blocks, usage: Usage, call: Call) -> list[tuple[Transfer, int]]:
    """Return each input that came to a GPU just to be split, with the label of its block's row."""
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
    """Select what the script made for this call since the last pass or update, and freed before the call."""
    start = usage.spans("scatter", call)[0].start
    since = max((span.end for span in usage.trace.spans if span.end <= start and span.phase in _WORK), default=0)
    made = usage.rows(blocks) & (blocks["born"] > since) & (blocks["died"] < start)
    return made & blocks["category"].isin(["input", "other"])


def _could_be_on_the_host(blocks: Blocks, usage: Usage, call: Call, label: int) -> bool:
    """Return whether the block was uploaded, converted from an upload, or made without any data kept on the GPU."""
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
    """Return the change in which scatter copies each chunk from the host, and all chunks are freed together."""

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
                blocks.loc[label, "size"] = size = row["size"] * shares(tensor).get(tensor.device or 0, 0.0)
                if call is usage.calls[-1]:
                    # A run is stopped at a call, when the script has already uploaded that call's inputs.
                    is_next = (blocks["born"] > row["born"]) & (blocks["died"] == NEVER) & usage.rows(blocks)
                    is_alike = (blocks[_LIKENESS] == row[_LIKENESS]).all(axis=1)
                    blocks.loc[is_next & is_alike, "size"] = size
                if len(twins):
                    blocks.loc[label, ["born", "died"]] = [twins["born"].min(), twins["died"].max()]
                    blocks.loc[label, "phase"], blocks.loc[label, "call"] = "scatter", call.id
        return blocks

    return change
