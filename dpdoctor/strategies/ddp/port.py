"""Writes the move from DataParallel to DDP."""

from __future__ import annotations

import ast

from dpdoctor.analysis.advice.names import wrapped_module, wrapper_name
from dpdoctor.analysis.advice.second_wrappers import notes_on_devices
from dpdoctor.analysis.advice.statements import assigned, calls_in, statement_at
from dpdoctor.analysis.memory.optimizers import stateful
from dpdoctor.analysis.usage import Usage, is_trained, under_trainer, usages
from dpdoctor.record.run import Run
from dpdoctor.record.trace import Optimizer
from dpdoctor.strategies.ddp.memory import Port

LOCAL_RANK = 'int(os.environ["LOCAL_RANK"])'
_MOST_OPTIMIZERS = 4


def ddp_code(run: Run, usage: Usage) -> str:
    """For speed, which needs no options."""
    if under_trainer(usage.trace):
        return f"# Launch with torchrun --nproc-per-node {usage.replicas}: Trainer then uses DDP by itself."
    lines = _start(usage.replicas, imports=[])
    trained = [other for other in usages(run) if other.trace is usage.trace and is_trained(other.typical)]
    for each in trained:
        model, module = wrapper_name(run, each), wrapped_module(run, each)
        lines.append(f"{model} = torch.nn.parallel.DistributedDataParallel({module}.cuda())")
    return "\n".join([*lines, *notes_on_devices(run, trained, f"[{LOCAL_RANK}]")])


def lean_ddp_code(run: Run, port: Port, sharded: bool) -> str:
    """For memory: one copy of the gradients, and if `sharded` a share of the optimizers' state."""
    imports = ["from torch.distributed.optim import ZeroRedundancyOptimizer"] if sharded else []
    lines = _start(port.usage.replicas, [*imports, "from torch.nn.parallel import DistributedDataParallel"])
    for usage in port.usages:
        model, module = wrapper_name(run, usage), wrapped_module(run, usage)
        lines.append(f"{model} = DistributedDataParallel(\n    {module}.cuda(), gradient_as_bucket_view=True)")
    if sharded:
        optimizers = stateful(port.usage.trace)[:_MOST_OPTIMIZERS]
        lines += dict.fromkeys(_sharded_optimizer(run, port.usage, optimizer) for optimizer in optimizers)
    return "\n".join([*lines, *notes_on_devices(run, port.usages, f"[{LOCAL_RANK}]")])


def launch_comment(run: Run, ranks: int) -> str:
    return f"# torchrun --nproc-per-node {ranks} {' '.join(run.script.argv)}"


def _start(ranks: int, imports: list[str]) -> list[str]:
    return [
        f"# Launch with torchrun --nproc-per-node {ranks}, and give each rank 1/{ranks} of",
        "# the batch (DistributedSampler), moved with .cuda().",
        "import os",
        *imports,
        f"torch.cuda.set_device({LOCAL_RANK})",
        'torch.distributed.init_process_group("nccl")',
    ]


def _sharded_optimizer(run: Run, usage: Usage, optimizer: Optimizer) -> str:
    statement = statement_at(run, optimizer.site)
    made = next((call for call in calls_in(statement) if ast.unparse(call.func).endswith(optimizer.type)), None)
    arguments = [f"{wrapper_name(run, usage)}.parameters()", f"torch.optim.{optimizer.type}"]
    if made is not None:
        given = [*made.args, *(keyword.value for keyword in made.keywords if keyword.arg == "params")]
        later = ("lr", "momentum") if optimizer.type == "SGD" else ("lr", "betas", "eps", "weight_decay")
        arguments = [
            ast.unparse(given[0]) if given else arguments[0],
            ast.unparse(made.func),
            *(f"{name}={ast.unparse(value)}" for name, value in zip(later, made.args[1:], strict=False)),
            *(ast.unparse(keyword) for keyword in made.keywords if keyword.arg != "params"),
        ]
    name = (made and assigned(statement)) or "optimizer"
    return f"{name} = ZeroRedundancyOptimizer(\n    {', '.join(arguments)})"
