"""Estimates of a DataParallel step's time, from facts that both back ends record."""

from __future__ import annotations

from collections.abc import Iterable

from dpdoctor.analysis.usage import Usage, shares
from dpdoctor.hardware import costs
from dpdoctor.hardware.gpus import DEFAULT_MODEL, MODELS
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Layer

# Backward does twice the forward pass's arithmetic.
_PASSES = 3
# A tensor is written once, and read about twice.
_TOUCHES = 3
_COMPUTING = ("apply", "forward", "loss", "loss-backward", "backward", "optimizer")


class Speed:
    def __init__(self, run: Run, usage: Usage) -> None:
        gpu = MODELS.get(run.setup.gpu_model, MODELS[DEFAULT_MODEL])
        self.costs = costs.CostModel(gpu, costs.LINKS.get(run.setup.link, costs.LINKS[gpu.link]))
        self._usage = usage
        inputs = usage.typical.inputs
        self.largest_share = max(shares(inputs[0]).values()) if inputs else 1.0

    def arithmetic(self, layers: Iterable[Layer], share: float = 1.0) -> float:
        """Forward and backward, on one GPU, for this share of the batch."""
        return sum(
            _PASSES * self.costs.kernel_seconds(layer.flops * share, layer.parameter_bytes, layer.precision)
            for layer in layers
            if layer.calls
        )

    def traffic(self, layers: Iterable[Layer]) -> float:
        """Broadcasting these layers' parameters, and reducing their gradients."""
        return 2 * self.costs.peer_seconds(sum(layer.parameter_bytes for layer in layers))

    def step(self) -> float:
        usage, call = self._usage, self._usage.typical
        made = [block for block in usage.trace.blocks if block.step == call.step and block.phase in _COMPUTING]
        at_home = sum(block.requested for block in made if block.device == usage.home and not block.role)
        gpu = self.arithmetic(usage.wrapper.layers, self.largest_share)
        gpu += self.costs.kernel_seconds(0, _TOUCHES * at_home, "float32")
        python = costs.FORWARD_OP_SECONDS * sum(block.phase == "apply" for block in made)
        python += costs.REPLICATED_TENSOR_SECONDS * 2 * len(usage.wrapper.layers) * usage.replicas
        moved = sum(self.costs.peer_seconds(tensor.bytes) for tensor in (*call.inputs, *call.outputs, *call.outputs))
        return max(gpu, python) + self.traffic(usage.wrapper.layers) + moved
