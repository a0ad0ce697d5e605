"""Divides a span's measured time among the host, the kernels and the link.

Hooking each op on real GPUs would change the memory that is being measured. So the ops are inferred from what they
allocated, priced as the simulator prices them, and then fitted to the time that the span took.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dpdoctor.analysis.batch import shares
from dpdoctor.analysis.usage import Usage, is_trained
from dpdoctor.hardware import costs
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Call, Span
from dpdoctor.record.work import GPU_TIMES, HOST_TIMES, Work
from dpdoctor.strategies.dp.speed.step import COPYING_PHASES, WEIGHT_PHASES

# A tensor is written once, and read about twice.
_TOUCHES = 3
# A span that took this many times the model's time, and the slack, ran kernels that were not seen.
_MAX_ERROR = 2.0
_SLACK_SECONDS = 5e-3
_ONE_GPU_PHASES = ("forward", "loss", "loss-backward", "optimizer")


def measured_work(
    run: Run, model: costs.CostModel, spans: Sequence[Span], calls: Sequence[tuple[Usage, Call]]
) -> tuple[list[dict[int, Work]], bool]:
    """Return each span's work on each GPU, and whether that explains most of the step."""
    trace, source_device = calls[0][0].trace, calls[0][0].source_device
    pinned = any(loader.pin_memory for loader in trace.loaders)
    backward_seconds = sum(span.seconds for span in spans if span.phase == "backward")
    backward = [span for span in spans if span.phase in ("loss-backward", "backward")]
    first_backward = next((span for span in backward if span.seconds >= model.host.backward["start"]), None)
    births = [block.born for block in trace.blocks]
    result, unexplained = [], 0.0
    for span in spans:
        # Never zero, so that it can be stretched to the script's own Python.
        works: dict[int, Work] = defaultdict(Work, {source_device: Work(host=1e-6)})
        launch = model.host.thread("backward" in span.phase)["other"]
        for block in trace.blocks[bisect.bisect(births, span.start) : bisect.bisect(births, span.end)]:
            if block.uploaded and span.phase != "scatter":
                works[block.device] += _upload(model, block.requested, pinned)
            elif block.role not in ("scratch", "workspace") and span.phase not in COPYING_PHASES:
                works[block.device] += model.op(0, _TOUCHES * block.requested) + Work(host=launch)
        for usage, call in calls:
            if span.phase == "apply" and span.call == call.id:
                for device, work in _replicas(model, usage, call, backward=False):
                    works[device] += work + Work(host=model.host.replica_thread)
                    if call.cudnn_benchmark and work.plans:
                        # Tuning varies too much to be priced, and dwarfs the rest of the span.
                        rest = max(len(call.devices) * works[device].host, works[device].gpu_seconds)
                        works[device].planning = max(0.0, span.seconds - rest)
            elif span.phase == "backward" and is_trained(call) and backward_seconds:
                # The record does not say which call a backward span serves.
                for device, work in _replicas(model, usage, call, backward=True):
                    works[device] += work.scaled(span.seconds / backward_seconds, *HOST_TIMES, *GPU_TIMES)
        if span is first_backward:
            works[source_device] += Work(host=model.host.backward["start"])
        if span.phase in COPYING_PHASES:
            works[source_device] += _copies(model, span, calls, pinned)
        # On one shared GPU, only what a single GPU does alone takes as long as it would on several.
        if span.phase in _ONE_GPU_PHASES if run.shares_one_gpu else span.phase != "other":
            unexplained += _fit(works, span)
        result.append(works)
    # Nearly every loop reads its loss.
    result[-1][source_device] += Work(syncs=1)
    # The arithmetic of TorchScript is not counted, nor that of a wrapper that never runs with gradients.
    is_counted = all(any(x.calls for x in usage.wrapper.layers) for usage, _ in calls if usage.wrapper.layers)
    return result, is_counted and unexplained <= sum(span.seconds for span in spans) / 4


def _upload(model: costs.CostModel, size: int, pinned: bool) -> Work:
    return model.links.host_copy(size, pinned) + Work(syncs=int(not pinned))


def _replicas(model: costs.CostModel, usage: Usage, call: Call, backward: bool) -> Iterator[tuple[int, Work]]:
    """Yield each replica's matrix products, convolutions and RNNs, which its allocations do not show."""
    layers = sorted(usage.wrapper.layers, key=lambda layer: layer.order or 0)
    portions = shares(call.inputs[0]) if call.inputs else {}
    shapes = len({shape for layer in layers for shape in layer.convolutions})
    for device in call.devices:
        work = Work() if backward else model.host.planning(shapes, call.cudnn_benchmark)
        follows_trained = False
        for layer in layers:
            is_trainable = layer.parameter_bytes > layer.frozen_bytes
            # Backward has one product for the weights' gradient, and one for the input's or the hidden state's.
            products = is_trainable + (follows_trained or (is_trainable and layer.cells > 0)) if backward else 1
            follows_trained |= is_trainable
            flops = products * layer.flops * portions.get(device, 1 / len(call.devices))
            if flops and layer.cells:
                work += model.rnn(layer.cells, flops, layer.precision, backward)
            elif flops:
                work += model.op(flops, layer.parameter_bytes, layer.precision)
        # These ops were counted by their results.
        yield device, replace(work, ops=0, fixed=0.0)


def _copies(model: costs.CostModel, span: Span, calls: Sequence[tuple[Usage, Call]], pinned: bool) -> Work:
    moved = max(span.moved_bytes.values(), default=0)
    # A reduction names no call, but moves the weights of its own.
    usage, call = min(calls, key=lambda pair: (pair[1].id != span.call, abs(pair[0].weight_bytes - moved)))
    if span.phase in WEIGHT_PHASES:
        layers = usage.wrapper.layers
        # Where a layer has both, its parameters are a weight and a bias, as in BatchNorm.
        parameters = sum(min(x.tensors, 2) if x.buffer_bytes else x.tensors for x in layers if x.parameter_bytes)
        each = model.host.reduced_tensor * parameters
        if span.phase == "replicate":
            each = model.host.replicated_tensor * sum(layer.tensors for layer in layers)
        # A reduce costs what a broadcast does.
        return Work(host=each * len(call.devices)) + model.links.collective("broadcast", moved, len(call.devices))
    tensors = {"scatter": call.inputs, "gather": call.outputs}.get(span.phase, call.outputs[:1])
    uploaded = sum(tensor.bytes for tensor in tensors if tensor.device is None)
    crossing = sum(span.moved_bytes.values()) - uploaded
    work = Work(host=model.host.split_tensor * len(tensors) * len(call.devices))
    work += model.links.peer_copy(crossing) if crossing > 0 else Work()
    return work + _upload(model, uploaded, pinned) if uploaded else work


def _fit(works: dict[int, Work], span: Span) -> float:
    """Change the works so that they take as long as the span did. Return the time of any unseen kernels."""
    hosts = [work.host for work in works.values()]
    host = (max if "backward" in span.phase else sum)(hosts) + max(work.planning for work in works.values())
    gpu = max(work.gpu_seconds for work in works.values())
    longest = math.inf if span.phase in COPYING_PHASES else _MAX_ERROR * max(host, gpu)
    unseen = span.seconds - gpu if span.seconds > longest + _SLACK_SECONDS else 0.0
    for device, work in works.items():
        if unseen:
            works[device] += Work(arithmetic=unseen)
        elif gpu > min(host, span.seconds) and span.seconds <= longest:
            works[device] = work.scaled(span.seconds / gpu, *GPU_TIMES)
        elif span.seconds > host:
            # The host's side may be longer than the span, since the host runs ahead. The GPU's may not.
            works[device] = work.scaled(span.seconds / host, *HOST_TIMES)
    return unseen
