"""What a timeline would be if modules that the script calls directly were wrapped."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dpdoctor.analysis.layers import weight_bytes
from dpdoctor.analysis.timeline import Blocks, Change, joined, scaled
from dpdoctor.record.trace import DirectCall, Trace
from dpdoctor.strategies.dp.memory.chunks import is_lasting_workspace
from dpdoctor.units import MIB


def wrapped(trace: Trace, calls: Sequence[DirectCall], devices: Sequence[int]) -> Change:
    """For a job of one process."""

    def change(blocks: Blocks) -> Blocks:
        for call in calls:
            blocks = _wrapped(blocks, trace, call, devices)
        return _without_main_threads_workspace(blocks, devices)

    return change


def _without_main_threads_workspace(blocks: Blocks, devices: Sequence[int]) -> Blocks:
    """cuBLAS has one for each thread that multiplies, and the script's own thread no longer does."""
    lasting = blocks[is_lasting_workspace(blocks)]
    sizes = lasting.groupby("device")["size"]
    # The forward and the backward thread of a replica keep one each.
    needed = max(sizes.sum().reindex(list(devices)).min(), 2 * lasting["size"].max())
    return blocks.drop(lasting.index[sizes.cumsum() > needed + MIB])


def _wrapped(blocks: Blocks, trace: Trace, call: DirectCall, devices: Sequence[int]) -> Blocks:
    passing = (blocks["device"] == call.device) & ~is_lasting_workspace(blocks)
    passing &= blocks["category"].isin(["activation", "backward-temporary", "workspace"])
    forward = passing & (blocks["call"] == call.id) & (blocks["phase"] == "forward")
    if not forward.any():
        return blocks
    outputs = _outputs(blocks[forward], trace, call)
    split = forward | (passing & _in_its_backward(blocks, call, forward & ~blocks.index.isin(outputs.index)))
    rows = call.shape.sizes[0] if call.shape and call.shape.sizes else len(devices)
    shrinks = (blocks["category"] != "workspace") | call.uses_cudnn
    chunk = scaled(blocks, shrinks, -(-rows // len(devices)) / rows)[split].assign(call=-1)
    # A replica lets go of its output once that is gathered.
    chunk.loc[outputs.index, "died"] = outputs["born"] + 1.5
    parts = [chunk.assign(device=device) for device in devices]
    gathered = outputs.assign(category="gathered-output", born=outputs["born"] + 1.25, call=-1)
    return joined(blocks[~split], gathered, *parts, *_copies_of_weights(blocks, blocks[split], trace, call, devices))


def _outputs(made: Blocks, trace: Trace, call: DirectCall) -> Blocks:
    """The blocks that each pass returned: the last to be made, as far as they add up to its outputs."""
    labels = []
    for span in trace.spans:
        if span.call == call.id and span.phase == "forward":
            left = call.output_bytes
            alive = made[made["born"].between(span.start, span.end) & (made["died"] > span.end)]
            for label, size in alive.sort_values("born", ascending=False)["requested"].items():
                if call.output_bytes / 64 <= size <= left:
                    labels.append(label)
                    left -= size
    return made.loc[labels]


def _in_its_backward(blocks: Blocks, call: DirectCall, activations: pd.Series[bool]) -> pd.Series[bool]:
    """A layer's backward pass ends by releasing what it saved, so a block belongs to whoever releases next."""
    saved = blocks[(blocks["device"] == call.device) & blocks["category"].isin(["activation", "loss"])]
    saved = saved[saved["phase"].isin(["forward", "apply", "loss"])].sort_values("died")
    owned = np.append(activations[saved.index].to_numpy(), False)
    is_next = owned[np.searchsorted(saved["died"].to_numpy(), blocks["born"].to_numpy())]
    return blocks["phase"].isin(["backward", "loss-backward"]) & is_next & (call.graphs_used > 0)


def _copies_of_weights(
    blocks: Blocks, work: Blocks, trace: Trace, call: DirectCall, devices: Sequence[int]
) -> list[Blocks]:
    """Every other GPU gets the weights, and as the backward pass ends all have gradients, the first twice."""
    inside = sum(weight_bytes(wrapper.layers) for wrapper in trace.wrappers)
    weights = max(0, call.parameter_bytes - (inside if call.holds_wrapper else 0))
    row = work.iloc[:1].assign(size=float(weights), category="replica", phase="replicate", call=-1)
    parts = []
    for _, step in work.groupby("step"):
        start, end = step["born"].min(), step["born"].max() + 0.75
        for device in devices:
            if device != call.device:
                parts.append(row.assign(device=device, born=start, died=end))
        if call.graphs_used and call.trainable_bytes:
            made = blocks[(blocks["category"] == "gradient") & (blocks["phase"] == "backward")]
            end = max(end, made.loc[made["step"] == step["step"].iloc[0], "born"].max() + 0.75)
            parts += [row.assign(device=device, born=end - 0.25, died=end) for device in devices]
    lasting = blocks[is_lasting_workspace(blocks)]
    idle = [device for device in devices if device not in set(lasting["device"])]
    return [*parts, *(lasting[lasting["device"] == call.device].assign(device=device) for device in idle)]
