"""Linear layers cost more to copy between GPUs than splitting their work saves.

## What it finds
Linear layers at the end of a model whose weights take longer to broadcast, and whose gradients take longer
to reduce, than their arithmetic takes on one GPU. A layer applied to every token usually earns its keep.
An Embedding at the start counts only where it is most of the parameters.

## Why it matters
DataParallel sends every weight to every GPU, and every gradient back, in every step. AlexNet and VGG keep
nine tenths of their weights in three layers that do little of the work.

## Example
```python
model = nn.DataParallel(torchvision.models.vgg16()).cuda()
```

## Cure
Wrap only the rest of the model, as in `model.features = nn.DataParallel(model.features)`. The other GPUs
then hold less, so the imbalance rises although no peak does.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from dpdoctor.analysis import names
from dpdoctor.analysis.devices import imbalance
from dpdoctor.analysis.speed import Speed
from dpdoctor.analysis.timeline import Blocks, Change, freed_by, scaled
from dpdoctor.analysis.usage import Usage, is_trained
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Layer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule, time_severity
from dpdoctor.units import MIB, counted, format_seconds, format_size

_LEAST_BYTES = 8 * MIB


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for usage in filter(lambda usage: is_trained(usage.typical), evidence.usages):
        speed = Speed(evidence.run, usage)
        layers = sorted((layer for layer in usage.wrapper.layers if layer.calls), key=lambda layer: layer.order or 0)

        def gain(left_out: list[Layer], speed: Speed = speed) -> float:
            return (
                speed.traffic(left_out) - speed.arithmetic(left_out) + speed.arithmetic(left_out, speed.largest_share)
            )

        left_out = max(_candidates(layers), key=gain, default=[])
        rest = [layer for layer in layers if layer not in left_out]
        # If the rest is not worth splitting either, the trouble is the model's size and not these layers.
        if sum(layer.parameter_bytes for layer in left_out) < _LEAST_BYTES or gain(rest) >= 0:
            continue
        severity = time_severity(gain(left_out), speed.step())
        if severity is None:
            continue
        cure = _left_on_one_gpu(usage, left_out)
        message = _message(evidence, usage, speed, left_out, cure)
        fix = _fix(evidence.run, usage, left_out, rest)
        yield Diagnosis(severity, usage.wrapper.site, message, fix, cure, gain(left_out), "estimated")


def _candidates(layers: list[Layer]) -> Iterator[list[Layer]]:
    """Only the ends of a model can be left out of a wrapper."""
    total = sum(layer.parameter_bytes for layer in layers)
    for start in range(len(layers) - 1, 0, -1):
        if layers[start].type == "Linear":
            yield layers[start:]
        elif layers[start].parameter_bytes > MIB or layers[start].type.startswith("Conv"):
            break
    for end in range(1, len(layers)):
        if not layers[end - 1].type.startswith("Embedding"):
            break
        if sum(layer.parameter_bytes for layer in layers[:end]) > total / 2:
            yield layers[:end]


def _left_on_one_gpu(usage: Usage, layers: list[Layer]) -> Change:
    kept = 1 - sum(layer.parameter_bytes for layer in layers) / sum(x.parameter_bytes for x in usage.wrapper.layers)
    calls = [call.id for call in usage.calls]

    def change(blocks: Blocks) -> Blocks:
        mine, at_home = usage.rows(blocks), usage.rows(blocks, usage.home)
        blocks = scaled(blocks, mine & (blocks["phase"] == "replicate") & blocks["call"].isin(calls), kept)
        weights = mine & (blocks["category"] == "replica-gradient")
        weights &= sum(blocks["requested"].between(0.9 * x.parameter_bytes, x.parameter_bytes) for x in layers) > 0
        # At home the gradient is made once and becomes `.grad`, where before it lay beside the reduced one.
        for span in (span for span in usage.trace.spans if span.phase == "reduce"):
            blocks = freed_by(blocks, weights & at_home & (blocks["born"] < span.start), span.start)
        return blocks[~(weights & ~at_home)]

    return change


def _message(evidence: Evidence, usage: Usage, speed: Speed, layers: list[Layer], cure: Change) -> str:
    every, devices = usage.wrapper.layers, evidence.run.devices
    size = sum(layer.parameter_bytes for layer in layers)
    largest = max(layers, key=lambda layer: layer.parameter_bytes)
    others = f" and {counted(len(layers) - 1, 'other layer')}" if len(layers) > 1 else ""
    peaks = evidence.timeline.peaks(cure)
    other = evidence.timeline.place_of(usage.process, usage.typical.devices[-1])
    after = imbalance(peaks, [device.in_job for device in devices])
    return (
        f"{largest.type} `{largest.path}`{others} hold{'' if others else 's'} "
        f"{size / sum(layer.parameter_bytes for layer in every):.0%} of the weights ({format_size(size)}) and "
        f"do{'' if others else 'es'} {sum(x.flops for x in layers) / max(sum(x.flops for x in every), 1):.0%} of the "
        f"arithmetic. Broadcasting and reducing them takes about {format_seconds(speed.traffic(layers))} a step over "
        f"{speed.costs.link.name}; splitting their work saves "
        f"{format_seconds(speed.arithmetic(layers) - speed.arithmetic(layers, speed.largest_share))}. With them "
        f"left out of the wrapper, GPU {devices[other].index} falls from "
        f"{format_size(devices[other].peak_allocated_bytes)} to "
        f"about {format_size(peaks[other])}, so the imbalance rises to about {after or 0:.1f}: allow for that in any "
        "limit on imbalance."
    )


def _fix(run: Run, usage: Usage, left_out: list[Layer], rest: list[Layer]) -> str:
    model, built = names.wrapper_name(run, usage), names.construction(run, usage)
    wrap = ast.unparse(built.func) if built else "torch.nn.DataParallel"
    module = ast.unparse(built.args[0]) if built and built.args else model
    start = "# in place of wrapping the whole model\n" + ("" if module == model else f"{model} = {module}\n")
    outside, inside = ({layer.path.partition(".")[0] for layer in part} for part in (left_out, rest))
    children = usage.wrapper.children
    if usage.wrapper.module_type == "Sequential" and not outside & inside:
        is_tail = (left_out[0].order or 0) > (rest[0].order or 0)
        cut = min(map(children.index, outside)) if is_tail else max(map(children.index, outside)) + 1
        parts = f"{wrap}({model}[:{cut}]), {model}[{cut}:]" if is_tail else f"{model}[:{cut}], {wrap}({model}[{cut}:])"
        return f"{start}{model} = torch.nn.Sequential({parts}).cuda()"
    if len(inside) == 1 and not outside & inside and (child := inside.pop()).isidentifier():
        return f"{start}{model}.{child} = {wrap}({model}.{child})\n{model}.cuda()"
    return (
        f"{start}# In {usage.wrapper.module_type}, group all but {', '.join(layer.path for layer in left_out)} into "
        f"one module, `body`.\n{model}.body = {wrap}({model}.body)\n{model}.cuda()"
    )


RULE = Rule("large-linear", "speed", check)
