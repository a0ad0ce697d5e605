"""Tells how to port a script to DDP: by `fix --ddp`, or by hand where that writes no patch.

The rules print it as code, and `compare` as a list of sentences.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from dpdoctor.analysis.batch import batch_of, rows_of
from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.memory.optimizers import stateful
from dpdoctor.analysis.usage import Usage, usages
from dpdoctor.record.results import Comparison
from dpdoctor.record.run import Run
from dpdoctor.strategies.ddp.conversion import tolerant_options
from dpdoctor.strategies.ddp.memory import BUCKET_VIEW, ZERO

SET_DEVICE = 'import os\ntorch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'
_START = f'{SET_DEVICE}\ntorch.distributed.init_process_group("nccl")'
_WRAP = "model = torch.nn.parallel.DistributedDataParallel(\n    net.cuda(), [torch.cuda.current_device()]{options})"
_SHARD = """\
from torch.distributed.optim import ZeroRedundancyOptimizer
optimizer = ZeroRedundancyOptimizer(
    optimizer.param_groups, type(optimizer), lr=optimizer.defaults["lr"])"""
LOAD = """\
sampler = torch.utils.data.DistributedSampler(dataset)
loader = torch.utils.data.DataLoader(dataset, batch_size={samples}, sampler=sampler)"""
SET_EPOCH = "sampler.set_epoch(epoch)"
_SAVE = """\
if torch.distributed.get_rank() == 0:
    torch.save([model.state_dict(), optimizer.state_dict()], "checkpoint.pt")"""

# By package: the frameworks that set up DDP themselves, and what the launch needs first.
_LIGHTNING = 'Lightning sets up DDP itself, given strategy="ddp" and no DataParallel.'
_FRAMEWORKS = {
    "transformers": "Trainer uses DDP itself under torchrun.",
    "lightning": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "accelerate": "Accelerate sets up DDP itself, given a model with no DataParallel.",
}


class _Step(NamedTuple):
    prose: str
    code: str = ""


def port_code(run: Run, usage: Usage, bucket_view: bool = False, sharded: bool = False) -> str:
    """Return the port as commented code in general names, for a finding's fix."""
    batch = batch_of(usage.typical)
    steps = _steps(run, usage, rows_of(batch) if batch else None, {BUCKET_VIEW: True} if bucket_view else {}, sharded)
    parts = [part for step in steps for part in (comment(step.prose), step.code) if part]
    return "\n".join([*parts, launch_comment(run, usage.replicas)])


def port_steps(comparison: Comparison, dp: Run, tolerant: bool) -> list[str]:
    """Return the port as sentences, with the options that the DDP run needed or would gain from."""
    usage = next(usages(dp), None)
    if usage is None or "ddp" not in comparison.arms:
        return []
    peaks = comparison.ddp_options
    options = {BUCKET_VIEW: True} if peaks["both"] < 0.97 * peaks[ZERO] else {}
    if tolerant:
        options |= tolerant_options(usage.trace.torch or "")
    sharded = peaks[ZERO] < 0.95 * comparison.runs["ddp"].highest_peak
    steps = _steps(dp, usage, comparison.arms["ddp"].samples_per_step, options, sharded)
    *sentences, last = (f"{step.prose} {_on_one_line(step.code)}".strip() for step in steps)
    return [*sentences, f"{last} {_launch_command(dp, usage.replicas)}"]


def has_patch(run: Run, usage: Usage) -> bool:
    """Return whether `fix --ddp` takes the script: a file or a module that reads its batches from a DataLoader."""
    is_script = run.notebook is None and run.script.argv[:1] not in ([], ["--model"], ["--"])
    return is_script and any(loader.samples is not None for loader in usage.trace.loaders)


def launch_comment(run: Run, ranks: int) -> str:
    """Return the command that launches the script on `ranks` GPUs, as a comment."""
    return "\n".join(f"# {line}" for line in _launch_command(run, ranks).splitlines())


def _launch_command(run: Run, ranks: int) -> str:
    if run.notebook is not None:
        return f"!torchrun --nproc-per-node {ranks} train.py  # after a cell with %%writefile train.py"
    match run.script.argv:
        case [] | ["--model", *_]:
            target = ["train.py"]
        case ["--", program, *arguments]:
            target = [program, *arguments] if program.endswith(".py") else ["--no-python", program, *arguments]
        case argv:
            target = argv
    return shlex.join(["torchrun", "--nproc-per-node", str(ranks), *target])


def _steps(run: Run, usage: Usage, batch: int | None, options: dict[str, bool], sharded: bool) -> Iterator[_Step]:
    """Yield the steps in a script's order. The launch command completes the last one."""
    trace = usage.trace
    if framework := next((prose for package, prose in _FRAMEWORKS.items() if package in trace.frameworks), None):
        yield _Step(f"{framework} Launch with:")
        return
    if has_patch(run, usage):
        zero = ["--zero"] if sharded and stateful(trace) else []
        command = shlex.join(["dpdoctor", "fix", "--ddp", *zero, "--write", *run.script.argv])
        yield _Step(f"`{command}` writes the port and proves it. Then launch with:")
        return
    yield _Step('Start with this, before anything uses a GPU. After it, write "cuda" for "cuda:0":', _START)
    yield _Step(
        f"Take out DataParallel{at(*(each.wrapper.site for each in usages(run)))}. Wrap each model that trains in DDP, "
        "whole, with any layers that were outside the wrapper. For a model `net`:",
        _WRAP.format(options="".join(f", {name}={value}" for name, value in options.items())),
    )
    optimizers = stateful(trace) if sharded else []
    if optimizers:
        yield _Step(
            f"Shard the optimizer right after it is built{at(*(each.site for each in optimizers))}, before a scheduler "
            "or a checkpoint is applied to it. Its parameter groups keep its settings:",
            _SHARD,
        )
    yield from _data_steps(usage, batch)
    if optimizers:
        yield _Step(
            "Before each save, collect the optimizer's state, on every rank:", "optimizer.consolidate_state_dict()"
        )
    yield _Step("Save and log on rank 0 only, as in:", _SAVE)
    yield _Step("Launch with:")


def _data_steps(usage: Usage, batch: int | None) -> Iterator[_Step]:
    ranks, loader = usage.replicas, next(iter(usage.trace.loaders), None)
    if loader and loader.samples is not None and loader.batch_size:
        yield _Step(
            f"Give each rank 1/{ranks} of the data and of the batch. If the loader{at(loader.built_at)} has its own "
            "sampler, have that yield the rank's share. If not, keep its other arguments, except `shuffle`:",
            LOAD.format(samples=_share(loader.batch_size, ranks)),
        )
        yield _Step("Reshuffle at the start of each epoch:", SET_EPOCH)
    else:
        size = f"{_share(batch, ranks)} samples" if batch else f"1/{ranks} of the samples"
        yield _Step(
            f"Give each rank its own part of the data{at(loader.built_at if loader else None)}, in batches of {size}. "
            "All ranks must make the same number of steps."
        )
    yield _Step(
        f"Each rank computes the loss of its own samples, and DDP averages the gradients. Multiply a loss that sums "
        f"over the batch by {ranks}. A loss that compares samples with each other now sees only its rank's."
    )


def _share(batch: int, ranks: int) -> int:
    return max(1, batch // ranks)


def _on_one_line(code: str) -> str:
    return code.replace("(\n    ", "(").replace("\n    ", " ").replace("\n", "; ")
