"""Finds a Python loop that makes most of the replicas' ops, such as one over an RNN's time steps."""

from __future__ import annotations

from dpdoctor.analysis.fix_text import at
from dpdoctor.analysis.usage import Usage
from dpdoctor.record.trace import Layer
from dpdoctor.strategies.dp.speed.step import Step

_RECURRENT = ("LSTM", "GRU", "RNN")


def main_loop(step: Step) -> tuple[Usage, Layer] | None:
    """Return the layer that stands for the busiest loop, if loops make most of the calls of layers."""
    layers = [(usage, layer) for usage, _ in step.calls for layer in usage.wrapper.layers]
    looped = [(usage, layer) for usage, layer in layers if layer.loop]
    if 2 * sum(layer.calls for _, layer in looped) <= sum(layer.calls for _, layer in layers):
        return None

    def rank(pair: tuple[Usage, Layer]) -> tuple[int, bool]:
        return sum(layer.calls for _, layer in looped if layer.loop == pair[1].loop), _whole(pair[1]) in _RECURRENT

    return max(looped, key=rank)


def _whole(layer: Layer) -> str:
    return layer.type.removesuffix("Cell")


def about(layer: Layer) -> str:
    return (
        f"The loop{at(layer.loop)} calls {layer.type} `{layer.path}` {layer.looped_calls:,} times in each replica, "
        "and a smaller chunk takes as many calls."
    )


def advice(layer: Layer) -> str:
    if _whole(layer) in _RECURRENT:
        return (
            f"Replace the loop{at(layer.loop)} by one call of nn.{_whole(layer)} on the whole sequence, which runs the "
            "time steps without Python. If a step's input depends on the step before, keep the loop and port to DDP:"
        )
    return (
        f"If the loop{at(layer.loop)} computes an LSTM, a GRU or a plain RNN, replace it by one call of nn.LSTM, "
        "nn.GRU or nn.RNN on the whole sequence. If its iterations are independent, make them one batch. Otherwise "
        "port to DDP:"
    )
