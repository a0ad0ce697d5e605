"""The work in one steady step of a DataParallel job, counted from facts that both back ends record."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from dpdoctor.analysis.batch import rows_of, shares
from dpdoctor.analysis.layers import weight_bytes
from dpdoctor.analysis.usage import Usage, is_trained
from dpdoctor.record.trace import Block, Call, Layer, Transfer

_GRADIENTS = ("gradient", "replica-gradient")
_OUTSIDE = ("forward", "loss", "other")
_BACKWARD = ("backward", "loss-backward")


@dataclass(frozen=True)
class Ops:
    """Ops are not recorded, but nearly each makes one block."""

    count: int = 0
    bytes: float = 0


@dataclass(frozen=True)
class Pass:
    """One call of a wrapper. Bytes are for the whole batch, and the count of ops is for one replica."""

    usage: Usage
    call: Call
    layers: Sequence[Layer]
    ops: Ops
    largest_share: float
    # What crosses between GPUs, one way.
    scattered_bytes: float
    gathered_bytes: float
    tunes: bool

    @property
    def replicas(self) -> int:
        return len(self.call.devices)

    @property
    def trained(self) -> bool:
        return is_trained(self.call)

    @property
    def broadcast_bytes(self) -> int:
        return sum(layer.parameter_bytes + layer.buffer_bytes for layer in self.layers)

    @property
    def reduced_bytes(self) -> int:
        """Frozen parameters too."""
        return weight_bytes(self.layers) if self.trained else 0

    @property
    def copies(self) -> list[float]:
        """The sizes of all that crosses the link, forward and backward."""
        gathers = [self.gathered_bytes] * (1 + self.trained)
        return [self.scattered_bytes, self.broadcast_bytes, *gathers, self.reduced_bytes]

    @property
    def tensors(self) -> int:
        return sum(layer.tensors for layer in self.layers)

    @property
    def reduced_tensors(self) -> int:
        # Where a layer has both, its parameters are a weight and a bias, as in BatchNorm.
        counts = (min(x.tensors, 2) if x.buffer_bytes else x.tensors for x in self.layers if x.parameter_bytes)
        return sum(counts) if self.trained else 0

    @property
    def convolutions(self) -> int:
        return len({shape for layer in self.layers for shape in layer.convolutions})


@dataclass(frozen=True)
class Workload:
    passes: Sequence[Pass]
    batch: int
    uploaded_bytes: int
    pinned: bool
    # The replicas' backward pass: its count is for one of them, and its bytes leave out the weights' gradients.
    backward: Ops
    # On one GPU: the loss, and layers outside every wrapper.
    outside_forward: Ops
    outside_backward: Ops
    outside_layers: Sequence[Layer]
    optimized_tensors: int
    optimizer_traffic_bytes: int

    @property
    def lead(self) -> Pass:
        """The call that a finding about the whole job points at."""
        return max(self.passes, key=lambda one: (one.trained, one.broadcast_bytes))

    @property
    def is_counted(self) -> bool:
        """Arithmetic is not seen in TorchScript, or in a wrapper that never runs with gradients."""
        return all(any(layer.calls for layer in one.layers) for one in self.passes if one.layers)

    def changed(self, change: Callable[[Pass], Pass], usage: Usage | None = None) -> Workload:
        """With this change to one wrapper's passes, or to all."""
        return replace(
            self, passes=[change(one) if usage is None or one.usage is usage else one for one in self.passes]
        )


def workload_of(all_usages: Sequence[Usage]) -> Workload | None:
    """Of the first process that split a batch."""
    if not all_usages:
        return None
    trace = all_usages[0].trace
    calls = _steady_calls([usage for usage in all_usages if usage.trace is trace])
    first = calls[0][1]
    made = [block for block in trace.blocks if block.step == first.step and block.role not in ("scratch", "workspace")]
    computed = [block for block in made if not block.uploaded and block.role not in (*_GRADIENTS, "optimizer-state")]
    backward, outside_backward = _backward(made, first)
    batch = _rows(first)
    optimizers = [optimizer for optimizer in trace.optimizers if optimizer.steps]
    return Workload(
        passes=[_pass(usage, call, computed) for usage, call in calls],
        batch=batch,
        uploaded_bytes=sum(block.requested for block in made if block.uploaded and block.phase != "scatter")
        + sum(tensor.bytes for _, call in calls for tensor in call.inputs if tensor.device is None),
        pinned=any(loader.pin_memory for loader in trace.loaders),
        backward=backward,
        outside_forward=_ops(block for block in computed if block.phase in _OUTSIDE),
        outside_backward=outside_backward,
        outside_layers=[_outside_layer(made, batch)],
        optimized_tensors=sum(len(optimizer.parameter_sizes) for optimizer in optimizers),
        # An update reads a weight and its gradient and writes the weight; it passes over its state several times.
        optimizer_traffic_bytes=sum(3 * sum(o.parameter_sizes) + 7 * o.state_bytes for o in optimizers),
    )


def _steady_calls(all_usages: Sequence[Usage]) -> list[tuple[Usage, Call]]:
    """A step that trains on a full batch, with no validation after it, and not the first if there is another."""
    steps: dict[int, list[tuple[Usage, Call]]] = defaultdict(list)
    for usage in all_usages:
        for call in usage.calls:
            steps[call.step].append((usage, call))

    def fitness(step: int) -> tuple[bool, int, int, bool]:
        calls = [call for _, call in steps[step]]
        return any(map(is_trained, calls)), max(map(_rows, calls)), -len(calls), step > 1

    calls = sorted(steps[max(sorted(steps), key=fitness)], key=lambda pair: pair[1].id)
    if any(is_trained(call) for _, call in calls):
        return calls
    # A loop that never trains is all one step, so one call of each wrapper stands for a turn of it.
    return list({usage.wrapper.id: (usage, call) for usage, call in reversed(calls)}.values())


def _rows(call: Call) -> int:
    return rows_of(call.inputs[0]) if call.inputs else 0


def _ops(blocks: Iterable[Block]) -> Ops:
    sizes = [block.requested for block in blocks]
    return Ops(len(sizes), sum(sizes))


def _pass(usage: Usage, call: Call, computed: Sequence[Block]) -> Pass:
    ops = _ops(block for block in computed if block.phase == "apply" and block.call == call.id)
    layers = usage.wrapper.layers
    if not any(layer.calls for layer in layers):
        # The least that it can be: each weight is used once for each sample.
        layers = [replace(layer, flops=2 * layer.parameters * _rows(call)) for layer in layers]
    return Pass(
        usage,
        call,
        layers,
        Ops(ops.count // len(call.devices), ops.bytes),
        max(shares(call.inputs[0]).values(), default=1.0) if call.inputs else 1.0,
        scattered_bytes=sum(map(_crossing, call.inputs)),
        gathered_bytes=sum(map(_crossing, call.outputs)),
        tunes=call.cudnn_benchmark,
    )


def _crossing(tensor: Transfer) -> float:
    return 0 if tensor.device is None else tensor.bytes * (1 - shares(tensor).get(tensor.device, 0))


def _backward(made: Sequence[Block], call: Call) -> tuple[Ops, Ops]:
    """What the least busy GPU did is a replica's part. The rest was done for the whole batch."""
    blocks = [block for block in made if block.phase in _BACKWARD]
    counts = [sum(block.device == device for block in blocks) for device in call.devices]
    blocks = [block for block in blocks if block.role not in _GRADIENTS]
    portions = shares(call.inputs[0]) if call.inputs else {}
    split = min(
        sum(block.requested for block in blocks if block.device == device) / (portions.get(device) or 1 / len(counts))
        for device in call.devices
    )
    return Ops(min(counts), split), Ops(max(counts) - min(counts), max(0, _ops(blocks).bytes - split))


def _outside_layer(made: Sequence[Block], batch: int) -> Layer:
    """Layers outside the wrappers are known only by their gradients. Each weight serves each sample at least once."""
    size = sum(block.requested for block in made if block.role == "gradient" and block.phase in _BACKWARD)
    return Layer("", "", None, size // 4, size, flops=size // 2 * batch)
