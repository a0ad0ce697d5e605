"""Finds the lines whose tensors accumulate from one step to the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pandas as pd

from dpdoctor.analysis.memory.graphs import ends_of_passes, unused_graphs
from dpdoctor.analysis.timeline import NEVER, Blocks, freed_by
from dpdoctor.analysis.usage import site_of_call
from dpdoctor.record.basics import Site
from dpdoctor.record.trace import Trace
from dpdoctor.strategies.registry import MODEL_PHASES

# These are meant to last.
_STATE = ("parameter", "buffer", "gradient", "optimizer-state", "workspace", "ddp-bucket")
# A variable holds one round's tensor, and a `previous` one more.
_MIN_ROUNDS_HELD = 3
_MIN_EVALUATIONS = 4

Ticks = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Leak:
    process: int
    device: int
    site: Site
    category: str
    bytes_a_round: float
    rounds: int
    # A round is a batch of an evaluation loop, and not a training step.
    evaluating: bool
    # From the tick at which each block was allocated to the tick at which it would be freed if nothing kept it.
    releases: dict[float, float]


def leaks(blocks: Blocks, process: int, trace: Trace) -> list[Leak]:
    # What unused graphs hold is another rule's to claim.
    claimed = blocks["call"].isin([graphs.call for graphs in unused_graphs(trace)])
    blocks = blocks[(blocks["process"] == process) & (blocks["step"] > 0) & ~blocks["category"].isin(_STATE) & ~claimed]
    steps = {span.step: span.start for span in trace.spans if span.phase == "backward"}
    found = list(_leaks(blocks, process, trace, sorted(steps.values()), evaluating=False))
    evaluations = _evaluations(trace)
    taken = blocks["born"].isin([born for leak in found for born in leak.releases])
    of_evaluation = blocks[blocks["call"].isin(evaluations) & ~taken]
    return [*found, *_leaks(of_evaluation, process, trace, ends_of_passes(trace, set(evaluations)), evaluating=True)]


def _evaluations(trace: Trace) -> list[int]:
    """Return the ids of the calls in evaluation loops. A few passes a step are a teacher's views of one batch."""
    calls = [call for call in trace.calls if not call.with_gradients]
    loops = Counter((call.step, call.site) for call in calls)
    direct = [call for call in trace.direct_calls if not (call.graphs or call.training)]
    return [
        *(call.id for call in calls if loops[call.step, call.site] >= _MIN_EVALUATIONS),
        *(call.id for call in direct if call.calls >= _MIN_EVALUATIONS * max(trace.steps, 1)),
    ]


def _leaks(blocks: Blocks, process: int, trace: Trace, marks: list[int], evaluating: bool) -> Iterator[Leak]:
    """Yield the lines whose memory grows. `marks` has one tick in each round, and the record's end is one more."""
    if len(marks) < _MIN_ROUNDS_HELD:
        return
    ticks = np.array([*marks, NEVER - 1])
    blocks = blocks.assign(first=np.searchsorted(ticks, blocks["born"]), last=np.searchsorted(ticks, blocks["died"]))
    for _, group in blocks[blocks["last"] > blocks["first"]].groupby(["device", "file", "line", "phase"]):
        first, last = group["first"].to_numpy(), group["last"].to_numpy()
        alive = [(first <= mark) & (last > mark) for mark in range(len(ticks))]
        rounds = [len(set(first[chosen])) for chosen in alive]
        held = np.array([group["size"].to_numpy()[chosen].sum() for chosen in alive])
        row = group.iloc[0]
        if _keeps_gaining(rounds):
            most = int(np.argmax(rounds))
            count, rate, releases = rounds[most], held[most] / rounds[most], _replaced(group)
        elif row["category"] in ("loss", "other") and _grows_steadily(held[:-1]):
            # One tensor, joined to each round's result with `torch.cat`.
            count, rate = len(marks), float(np.diff(held[:-1]).mean())
            releases = dict(zip(group["born"], group["born"], strict=True))
        else:
            continue
        # The script gets hold of what a model made where it calls the model.
        called_at = site_of_call(trace, row["call"]) if row["phase"] in ("forward", *MODEL_PHASES) else None
        site = called_at or Site(row["file"], int(row["line"]))
        yield Leak(process, int(row["device"]), site, row["category"], float(rate), count, evaluating, releases)


def _keeps_gaining(rounds: list[int]) -> bool:
    """Return whether more and more rounds are held. A fixed queue levels off; a list emptied each epoch does not."""
    most = max(rounds)
    levels_off = any(rounds[mark] == rounds[mark + 1] == most for mark in range(len(rounds) - 2))
    return most >= _MIN_ROUNDS_HELD and not levels_off


def _grows_steadily(held: Ticks) -> bool:
    gains = np.diff(held)
    return len(gains) >= _MIN_ROUNDS_HELD and bool(gains.min() > 0.5 * gains.max() > 0)


def _replaced(group: Blocks) -> dict[float, float]:
    """Return when each block would be freed by a variable, which is when the next round's is assigned to it."""
    following = group.groupby("first")["born"].min().shift(-1).fillna(NEVER)
    return dict(zip(group["born"], group["first"].map(following) + 0.5, strict=True))


def kept_rows(blocks: Blocks, found: list[Leak]) -> pd.Series[float]:
    """Return when each of these leaks' blocks would be freed, and NaN for the other blocks."""
    releases = {(leak.process, born): tick for leak in found for born, tick in leak.releases.items()}
    keys = zip(blocks["process"], blocks["born"], strict=True)
    return pd.Series([releases.get(key, np.nan) for key in keys], blocks.index, dtype=float)


def without_leaks(blocks: Blocks, found: list[Leak]) -> Blocks:
    releases = kept_rows(blocks, found)
    return freed_by(blocks, releases.notna(), releases)
