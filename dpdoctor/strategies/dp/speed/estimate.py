"""Estimates a step's time on one GPU, under DataParallel and under DDP. docs/cost-model.md gives the errors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dpdoctor.analysis.layers import trainable_bytes
from dpdoctor.analysis.usage import Usage
from dpdoctor.hardware import costs
from dpdoctor.hardware.gpus import DEFAULT_MODEL, MODELS
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Layer
from dpdoctor.strategies.dp.speed.workload import Ops, Pass, Workload, workload_of

# A tensor is written once, and read about twice.
_TOUCHES = 3
# An optimizer lists each parameter in several ops.
_LISTINGS = 6
# Where the host sets the pace of both steps the conditions cancel out, but the counts of its work are still rough.
_LEEWAY = 1.15


@dataclass(frozen=True)
class Conditions:
    """Factors on the model's times, for what differs between machines and what the model may have wrong."""

    host: float = 1.0
    planning: float = 1.0
    link: float = 1.0
    kernels: float = 1.0


AS_MEASURED = Conditions()
# The constants come from a virtual machine with a slow host, and a GPU on which cuDNN has many plans to weigh.
FAST_HOST = Conditions(host=0.4, planning=0.12)
FAVOURABLE = replace(FAST_HOST, planning=0.0, link=0.8, kernels=1.5)
# Without peer access, copies go through the host and take twice as long.
UNFAVOURABLE = Conditions(host=1.25, planning=1.25, link=2.0, kernels=1 / 1.5)
WORST_TO_BEST = (UNFAVOURABLE, AS_MEASURED, FAVOURABLE)


class _Stage(NamedTuple):
    host: float
    gpu: float


def _duration(stages: Iterable[_Stage]) -> float:
    """The host runs ahead, and the GPU can neither begin a stage before it nor end one before it."""
    host = gpu = 0.0
    for stage in stages:
        gpu = max(max(gpu, host) + stage.gpu, host + stage.host)
        host += stage.host
    return gpu


@dataclass(frozen=True)
class Speed:
    costs: costs.CostModel
    work: Workload
    conditions: Conditions = AS_MEASURED
    # The batch, as a multiple of the script's.
    scale: float = 1.0

    def under(self, conditions: Conditions) -> Speed:
        return replace(self, conditions=conditions)

    def doing(self, work: Workload) -> Speed:
        return replace(self, work=work)

    def untuned(self) -> Speed:
        """With `cudnn.benchmark` off. Its cost is blamed once, and would dwarf every other."""
        return self.doing(self.work.changed(lambda one: replace(one, tunes=False)))

    # Whole steps

    def one_gpu(self) -> float:
        return _duration(self._plain_stages(1.0))

    def data_parallel(self) -> float:
        return _duration(self._split_stages())

    def ddp(self) -> float:
        """For the same batch in all. A ring moves the gradients nearly twice; no overlap is counted."""
        lead = self.work.lead
        size = trainable_bytes((*lead.layers, *self.work.outside_layers))
        return _duration(self._plain_stages(1 / lead.replicas)) + self.link(2 * size * (1 - 1 / lead.replicas))

    def gpu_time_saved(self, cured: Workload) -> float:
        """By a cure that moves less. A slow host can hide copies behind its own work, but that is another fault."""
        gpus_only = self.under(Conditions(host=0.0, planning=0.0))
        return gpus_only.data_parallel() - gpus_only.doing(cured).data_parallel()

    def gain(self) -> float:
        return self.one_gpu() / self.data_parallel()

    def gain_range(self) -> tuple[float, float]:
        gains = [self.under(conditions).gain() for conditions in WORST_TO_BEST]
        most = self.work.lead.replicas
        return min(*gains, most) / _LEEWAY, min(max(gains) * _LEEWAY, float(most))

    # Their parts

    def link(self, size: float) -> float:
        return self.conditions.link * self.costs.peer_seconds(size) if size else 0.0

    def arithmetic(self, layers: Iterable[Layer], share: float = 1.0) -> float:
        """Of a forward pass, for this share of the batch. Weights are read whatever the share."""
        return self.conditions.kernels * sum(
            self.costs.kernel_seconds(layer.flops * share * self.scale, layer.parameter_bytes, layer.precision)
            for layer in layers
            if layer.flops
        )

    def recurrence(self, one: Pass) -> float:
        """The time steps of RNNs, forward and backward."""
        return self._cells(one, costs.FORWARD_CELL_SECONDS + one.trained * costs.BACKWARD_CELL_SECONDS)

    def replicating(self, one: Pass) -> float:
        return self.conditions.host * one.replicas * one.tensors * costs.REPLICATED_TENSOR_SECONDS

    def taking_turns(self, one: Pass) -> float:
        """The replicas' forward passes, which the GIL runs one op at a time."""
        each = costs.REPLICA_THREAD_SECONDS + one.ops.count * costs.REPLICA_OP_SECONDS
        return self.conditions.host * one.replicas * each

    def reducing(self, one: Pass) -> float:
        return self.conditions.host * one.replicas * one.reduced_tensors * costs.REDUCED_TENSOR_SECONDS

    def python(self) -> float:
        """All of Python's work for the replicas."""
        return sum(self.replicating(one) + self.taking_turns(one) + self.reducing(one) for one in self.work.passes)

    def planning(self, one: Pass) -> float:
        """Outside the GIL, so taken to run side by side."""
        if one.tunes:
            return self.conditions.host * one.convolutions * costs.CONVOLUTION_TUNING_SECONDS
        return self.conditions.planning * one.convolutions * costs.CONVOLUTION_PLAN_SECONDS

    def saved_by_splitting(self) -> float:
        """The GPU's time only: the host queues as many ops for a chunk as for a batch."""

        def kernels(split: bool) -> float:
            forward = sum(self._forward(one, one.largest_share if split else 1.0) for one in self.work.passes)
            return forward + self._backward(self.work.lead.largest_share if split else 1.0).gpu

        return kernels(split=False) - kernels(split=True)

    def _plain_stages(self, share: float) -> Iterator[_Stage]:
        yield self._upload(share)
        for one in self.work.passes:
            yield _Stage(self.conditions.host * one.ops.count * costs.FORWARD_OP_SECONDS, self._forward(one, share))
        yield from self._outside(share)
        yield self._backward(share)
        yield self._optimizer()

    def _split_stages(self) -> Iterator[_Stage]:
        passes, share = self.work.passes, self.work.lead.largest_share
        # Pinned chunks travel side by side. Pageable ones go one after another, through the host's own copy.
        yield self._upload(share if self.work.pinned and not self.work.lead.scattered_bytes else 1.0)
        for one in passes:
            yield self._transfer(one, len(one.call.inputs), one.scattered_bytes)
            yield _Stage(self.replicating(one), self.link(one.broadcast_bytes))
            yield _Stage(self.taking_turns(one) + self.planning(one), self._forward(one, one.largest_share))
            yield self._transfer(one, len(one.call.outputs), one.gathered_bytes)
        yield from self._outside(1.0)
        trained = [one for one in passes if one.trained]
        yield from (self._transfer(one, 1, one.gathered_bytes) for one in trained)
        yield self._backward(share)
        for one in trained:
            yield _Stage(self.reducing(one), self.link(one.reduced_bytes))
            if any(tensor.requires_grad for tensor in one.call.inputs):
                yield self._transfer(one, 1, one.scattered_bytes)
        yield self._optimizer()

    def _upload(self, share: float) -> _Stage:
        seconds = self.costs.host_copy_seconds(self.work.uploaded_bytes * share * self.scale, self.work.pinned)
        seconds *= 1.0 if self.work.pinned else self.conditions.host
        return _Stage(seconds, seconds)

    def _transfer(self, one: Pass, tensors: int, size: float) -> _Stage:
        host = self.conditions.host * one.replicas * tensors * costs.SPLIT_TENSOR_SECONDS
        return _Stage(host, self.link(size * self.scale))

    def _traffic(self, ops: Ops, share: float) -> float:
        size = _TOUCHES * ops.bytes * share * self.scale
        return self.conditions.kernels * self.costs.kernel_seconds(0, size, "float32")

    def _cells(self, one: Pass, seconds: float) -> float:
        return self.conditions.host * seconds * sum(layer.cells for layer in one.layers)

    def _products(self, layers: Sequence[Layer], share: float, cells: float) -> float:
        """An RNN waits for its arithmetic or for its cells to be queued, whichever is slower."""
        recurrent = self.arithmetic((layer for layer in layers if layer.cells), share)
        return self.arithmetic((layer for layer in layers if not layer.cells), share) + max(recurrent, cells)

    def _forward(self, one: Pass, share: float) -> float:
        cells = self._cells(one, costs.FORWARD_CELL_SECONDS)
        return self._products(one.layers, share, cells) + self._traffic(one.ops, share)

    def _backward(self, share: float) -> _Stage:
        trained = [one for one in self.work.passes if one.trained]
        if not trained:
            return _Stage(0.0, 0.0)
        gpu = self._traffic(self.work.backward, share)
        for one in trained:
            cells = self._cells(one, costs.BACKWARD_CELL_SECONDS)
            gpu += self._products(list(_backward_products(one.layers)), share, cells)
        host = costs.BACKWARD_START_SECONDS + self.work.backward.count * costs.BACKWARD_OP_SECONDS
        return _Stage(self.conditions.host * host, gpu)

    def _outside(self, share: float) -> Iterator[_Stage]:
        work, arithmetic = self.work, self.arithmetic(self.work.outside_layers, share)
        for ops, each, products in [
            (work.outside_forward, costs.FORWARD_OP_SECONDS, 1),
            (work.outside_backward, costs.BACKWARD_OP_SECONDS, 2),
        ]:
            yield _Stage(self.conditions.host * ops.count * each, products * arithmetic + self._traffic(ops, share))

    def _optimizer(self) -> _Stage:
        host = self.work.optimized_tensors * _LISTINGS * costs.LISTED_TENSOR_SECONDS
        gpu = self.costs.kernel_seconds(0, self.work.optimizer_traffic_bytes, "float32")
        return _Stage(self.conditions.host * host, self.conditions.kernels * gpu)


def _backward_products(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Each layer once for its weights' gradient, if it learns, and once for its input's, if an earlier one does."""
    behind_a_learner = False
    for layer in sorted(layers, key=lambda layer: layer.order or 0):
        learns = layer.parameter_bytes > layer.frozen_bytes
        if learns:
            yield layer
        # A recurrent layer's input includes its own earlier state.
        if behind_a_learner or (learns and layer.cells):
            yield layer
        behind_a_learner |= learns


def speed_of(run: Run, all_usages: Sequence[Usage]) -> Speed | None:
    """None where no batch was split."""
    work = workload_of(all_usages)
    if work is None:
        return None
    gpu = MODELS.get(run.setup.gpu_model, MODELS[DEFAULT_MODEL])
    return Speed(costs.CostModel(gpu, costs.LINKS.get(run.setup.link, costs.LINKS[gpu.link])), work)


def misses_work(run: Run, speed: Speed) -> bool:
    """Whether the GPUs did much that was not counted, such as products outside any layer.

    The recorded times can only say so when the GPUs are distinct cards.
    """
    recorded = sum(phase.seconds for phase in run.phases if phase.name in ("apply", "backward"))
    return not speed.work.is_counted or (not run.shares_one_card and recorded > 2 * speed.data_parallel() + 0.01)


def speed_up(run: Run, speed: Speed) -> tuple[float, float]:
    """The estimated range of the job's speed-up over one GPU, leaving out the wait for data."""
    low, high = speed.gain_range()
    return low, max(high, float(speed.work.lead.replicas)) if misses_work(run, speed) else high
