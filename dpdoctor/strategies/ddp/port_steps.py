"""Lists the steps that port this script to DDP."""

from __future__ import annotations

from dpdoctor.analysis.advice.names import wrapped_module, wrapper_name
from dpdoctor.analysis.memory.optimizers import with_most_state
from dpdoctor.analysis.usage import usages
from dpdoctor.record.basics import Site
from dpdoctor.record.results import Comparison
from dpdoctor.record.run import Run
from dpdoctor.strategies.ddp.memory import BUCKET_VIEW, ZERO


def port_steps(comparison: Comparison, dp: Run, tolerant: bool) -> list[str]:
    split = list(usages(dp))
    if not split or "ddp" not in comparison.arms:
        return []
    trace, ranks = split[0].trace, split[0].replicas
    peak, options = comparison.runs["ddp"].highest_peak, comparison.ddp_options

    def at(site: Site | None) -> str:
        return f"{site.file}:{site.line}: " if site else ""

    extras = [f"{BUCKET_VIEW}=True"] if options["both"] < 0.97 * options[ZERO] else []
    if tolerant:
        extras += ["find_unused_parameters=True", "broadcast_buffers=False"]
    steps = [
        'First of all: torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) and '
        'torch.distributed.init_process_group("nccl"). Write "cuda" wherever the script has "cuda:0".'
    ]
    for usage in split:
        name = wrapper_name(dp, usage)
        module = wrapped_module(dp, usage)
        if "." in name and not name.startswith("self."):
            # Layers outside a wrapper need their gradients averaged too.
            module = name = name.rpartition(".")[0]
        arguments = ", ".join([f"{module}.cuda()", *extras])
        steps.append(
            f"{at(usage.wrapper.site)}in place of DataParallel, {name} = DistributedDataParallel({arguments})."
        )
    samples = comparison.arms["ddp"].samples_per_step
    each = f"{samples // ranks} samples" if samples else f"1/{ranks} of the batch"
    if trace.loaders and trace.loaders[0].samples is None:
        steps.append(f"{at(trace.loaders[0].built_at)}let each rank load its own part of the data, {each} a batch.")
    elif trace.loaders:
        steps.append(
            f"{at(trace.loaders[0].built_at)}give the loader a DistributedSampler and a batch of {each}, and call the "
            "sampler's set_epoch(epoch) in every epoch."
        )
    else:
        steps.append(f"Make each rank's batch from its own part of the data: {each} a step.")
    if any(tensor.device is None for tensor in split[0].typical.inputs):
        steps.append(f"{at(split[0].typical.site)}move the inputs with .cuda(); DataParallel did that for you.")
    if options[ZERO] < 0.95 * peak and (optimizer := with_most_state(trace)):
        steps.append(f"{at(optimizer.site)}use {ZERO}(parameters, torch.optim.{optimizer.type}, ...) as the optimizer.")
    return [*steps, "Save and log on rank 0 only.", f"Launch with torchrun --nproc-per-node {ranks}."]
