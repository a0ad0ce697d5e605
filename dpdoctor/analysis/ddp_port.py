"""The move from DataParallel to DDP: what each part of it would save, and its code."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from dpdoctor.analysis import cures, names
from dpdoctor.analysis.timeline import Blocks, Change, Timeline
from dpdoctor.analysis.usage import Usage, is_trained
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Optimizer

# Of the highest peak. A smaller gain is not worth the time that replaying the whole port takes.
_NEGLIGIBLE = 0.02


@dataclass(eq=False)
class Port:
    """The job's trained wrappers, the largest first, and the optimizer with the most state."""

    usages: list[Usage]
    optimizer: Optimizer | None

    @property
    def usage(self) -> Usage:
        return self.usages[0]

    @cached_property
    def plain(self) -> Change:
        return cures.as_ddp(self.usages)

    @cached_property
    def settled(self) -> Change:
        return cures.as_ddp(self.usages, settled=True)

    def sharded(self, blocks: Blocks) -> Blocks:
        share = cures.largest_shard(self.optimizer.parameter_sizes, self.usage.replicas) if self.optimizer else 1.0
        return self.plain(cures.optimizer_scaled(self.usage, share)(blocks))

    def gain_of_sharding(self, timeline: Timeline) -> int:
        """DDP also splits the loss and the inputs, which are other rules' to claim."""
        if (
            self.optimizer is None
            or timeline.saving(cures.optimizer_scaled(self.usage, 0)) < _NEGLIGIBLE * timeline.run.highest_peak
        ):
            return 0
        saving = timeline.saving(self.sharded)
        return min(saving, saving - timeline.saving(self.plain))

    def gain_of_buckets(self, timeline: Timeline, settled: bool = False) -> int:
        def without_second_copy(blocks: Blocks) -> Blocks:
            return blocks[~(self.usage.rows(blocks) & (blocks["phase"] == "reduce"))]

        most = timeline.saving(without_second_copy)
        if most < _NEGLIGIBLE * timeline.run.highest_peak:
            return 0
        return min(most, timeline.saving(self.settled if settled else self.plain))


def port_of(usages: Sequence[Usage]) -> Port | None:
    trained = sorted((u for u in usages if is_trained(u.typical)), key=lambda usage: -usage.trainable_bytes)
    if not trained:
        return None
    optimizers = [optimizer for optimizer in trained[0].trace.optimizers if optimizer.state_bytes]
    largest = max(optimizers, key=lambda optimizer: optimizer.state_bytes, default=None)
    return Port([usage for usage in trained if usage.process == trained[0].process], largest)


def ddp_code(run: Run, port: Port, sharded: bool) -> str:
    ranks = port.usage.replicas
    lines = [
        f"# Launch with torchrun --nproc-per-node {ranks}, and give each rank 1/{ranks} of",
        "# the batch (DistributedSampler), moved with .cuda().",
        "import os",
        *(["from torch.distributed.optim import ZeroRedundancyOptimizer"] if sharded else []),
        "from torch.nn.parallel import DistributedDataParallel",
        'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
        'torch.distributed.init_process_group("nccl")',
    ]
    for usage in port.usages:
        model, module = names.wrapper_name(run, usage), names.wrapped_module(run, usage)
        lines.append(f"{model} = DistributedDataParallel(\n    {module}.cuda(), gradient_as_bucket_view=True)")
    if sharded:
        optimizers = [optimizer for optimizer in port.usage.trace.optimizers if optimizer.state_bytes]
        lines += dict.fromkeys(_sharded_optimizer(run, port.usage, optimizer) for optimizer in optimizers[:4])
    return "\n".join(lines)


def _sharded_optimizer(run: Run, usage: Usage, optimizer: Optimizer) -> str:
    statement = names.statement_at(run, optimizer.site)
    made = next((call for call in names.calls_in(statement) if ast.unparse(call.func).endswith(optimizer.type)), None)
    arguments = [f"{names.wrapper_name(run, usage)}.parameters()", f"torch.optim.{optimizer.type}"]
    if made is not None:
        given = [*made.args, *(keyword.value for keyword in made.keywords if keyword.arg == "params")]
        later = ("lr", "momentum") if optimizer.type == "SGD" else ("lr", "betas", "eps", "weight_decay")
        arguments = [
            ast.unparse(given[0]) if given else arguments[0],
            ast.unparse(made.func),
            *(f"{name}={ast.unparse(value)}" for name, value in zip(later, made.args[1:], strict=False)),
            *(ast.unparse(keyword) for keyword in made.keywords if keyword.arg != "params"),
        ]
    name = (made and names.assigned(statement)) or "optimizer"
    return f"{name} = ZeroRedundancyOptimizer(\n    {', '.join(arguments)})"
