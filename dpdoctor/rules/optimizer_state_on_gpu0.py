"""The optimizer's state is all on the first GPU.

## What it finds
Under DataParallel the optimizer sees only the original parameters, so its state and its temporaries live
beside them, and the other GPUs hold none.

## Why it matters
Adam keeps two more copies of the weights, and briefly makes a third. For a model with many weights and
few activations, that is most of the first GPU's peak.

## Example
```python
model = nn.DataParallel(net).cuda()
optimizer = torch.optim.Adam(model.parameters())
```

## Cure
Move to DDP with `ZeroRedundancyOptimizer`, which gives each GPU a share of the state; plain DDP gives each
GPU all of it. Or take an optimizer with less state.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from dpdoctor.analysis import cures, names
from dpdoctor.analysis.timeline import Blocks, Change
from dpdoctor.analysis.usage import Usage, is_trained
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Optimizer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.units import format_size


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    trained = [usage for usage in evidence.usages if is_trained(usage.typical)]
    if not trained:
        return
    usage, timeline = max(trained, key=lambda usage: usage.trainable_bytes), evidence.timeline
    optimizers = [optimizer for optimizer in usage.trace.optimizers if optimizer.state_bytes]
    if not optimizers:
        return
    optimizer = max(optimizers, key=lambda found: found.state_bytes)
    shard = cures.optimizer_scaled(usage, cures.largest_shard(optimizer.parameter_sizes, usage.replicas))
    ddp = cures.as_ddp([usage, *(other for other in trained if other is not usage and other.process == usage.process)])

    def cure(blocks: Blocks) -> Blocks:
        return ddp(shard(blocks))

    # DDP also splits the loss and the inputs, which are other rules' to claim.
    severity = evidence.memory_severity(min(timeline.saving(cure), timeline.saving(ddp, shard) - timeline.saving(ddp)))
    if severity is None:
        return
    state = sum(found.state_bytes for found in optimizers)
    message = (
        f"{optimizer.type} keeps {format_size(state)} of state for {format_size(sum(optimizer.parameter_sizes))} of "
        f"weights, all on {evidence.gpu(usage, usage.home)}. With DDP and ZeroRedundancyOptimizer each of "
        f"{usage.replicas} GPUs keeps a share, and peaks at {format_size(max(timeline.peaks(cure)))}; DDP with the "
        f"same optimizer would peak at {format_size(max(timeline.peaks(ddp)))} on each. Staying with DataParallel, "
        f"an optimizer with no state would free {format_size(timeline.saving(cures.optimizer_scaled(usage, 0)))}"
    )
    if state > 1.5 * sum(optimizer.parameter_sizes):
        message += f", and SGD with momentum {format_size(timeline.saving(_momentum_only(usage, optimizer)))}"
    yield Diagnosis(severity, optimizer.site, message + ".", _fix(evidence.run, usage, optimizer), cure)


def _momentum_only(usage: Usage, optimizer: Optimizer) -> Change:
    def change(blocks: Blocks) -> Blocks:
        blocks = blocks[~(usage.rows(blocks) & (blocks["category"] == "optimizer-temporary"))]
        return cures.optimizer_scaled(usage, sum(optimizer.parameter_sizes) / optimizer.state_bytes)(blocks)

    return change


def _fix(run: Run, usage: Usage, optimizer: Optimizer) -> str:
    model, statement = names.wrapper_name(run, usage), names.statement_at(run, optimizer.site)
    built = names.construction(run, usage)
    module = ast.unparse(names.without_moves(built.args[0])) if built and built.args else model
    made = next((call for call in names.calls_in(statement) if ast.unparse(call.func).endswith(optimizer.type)), None)
    arguments = [f"{model}.parameters()", f"torch.optim.{optimizer.type}"]
    if made is not None and made.args:
        rate = [f"lr={ast.unparse(made.args[1])}"] if len(made.args) > 1 else []
        arguments = [ast.unparse(made.args[0]), ast.unparse(made.func), *rate, *map(ast.unparse, made.keywords)]
    return (
        f"# Launch with torchrun --nproc-per-node {usage.replicas}; each rank takes 1/{usage.replicas} of the batch.\n"
        "from torch.distributed.optim import ZeroRedundancyOptimizer\n"
        "from torch.nn.parallel import DistributedDataParallel\n"
        'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))\n'
        'torch.distributed.init_process_group("nccl")\n'
        f"{model} = DistributedDataParallel(\n    {module}.cuda(), gradient_as_bucket_view=True)\n"
        f"{(made and names.assigned(statement)) or 'optimizer'} = ZeroRedundancyOptimizer(\n    {', '.join(arguments)})"
    )


RULE = Rule("optimizer-state-on-gpu0", "memory", check, restructures=True)
