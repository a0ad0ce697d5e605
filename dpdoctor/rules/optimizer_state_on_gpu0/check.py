"""The optimizer's state is all on the first GPU."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import comment
from dpdoctor.analysis.memory.optimizers import optimizer_scaled
from dpdoctor.analysis.timeline import Blocks, Change
from dpdoctor.analysis.usage import Usage, under_trainer
from dpdoctor.record.trace import Optimizer
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.ddp.memory import port_of
from dpdoctor.strategies.ddp.port import launch_comment, port_code
from dpdoctor.units import format_size

_FOR_TRAINER = comment(
    'In TrainingArguments, optim="adafactor" keeps almost no state, but trains differently. To keep the optimizer and '
    "shard its state, set fsdp=True instead, and launch with:"
)


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    port, timeline = port_of(evidence.usages), evidence.timeline
    if port is None or port.optimizer is None:
        return
    usage, optimizer = port.usage, port.optimizer
    severity = evidence.memory_severity(port.gain_of_sharding(timeline))
    imbalance = evidence.imbalance
    is_the_cause = imbalance is not None and imbalance.leading.category == "optimizer-state"
    if severity is None and not is_the_cause:
        return
    # Both rules' fix is the move to DDP, so only one of them speaks.
    if severity != "warning" and evidence.memory_severity(port.gain_of_buckets(timeline)) == "warning":
        return
    state = sum(found.state_bytes for found in usage.trace.optimizers)
    weights = sum(sum(found.parameter_sizes) for found in usage.trace.optimizers if found.state_bytes)
    stateless = optimizer_scaled(usage, 0)
    message = (
        f"{optimizer.type} keeps {format_size(state)} of state for {format_size(weights)} of "
        f"weights, all on {evidence.gpu(usage, usage.source_device)}. With DDP and ZeroRedundancyOptimizer each of "
        f"{usage.replicas} GPUs keeps a share, and peaks at {format_size(max(timeline.peaks(port.sharded)))}; DDP with "
        f"the same optimizer would peak at {format_size(max(timeline.peaks(port.plain)))} on each. Staying with "
        f"DataParallel, an optimizer with no state would free {format_size(timeline.saving(stateless))}"
    )
    if state > 1.5 * weights:
        message += f", and SGD with momentum {format_size(timeline.saving(_momentum_only(usage, optimizer)))}"
    if severity is None:
        # Whatever the move to DDP would free is not the state's share, so no saving is claimed.
        message += ". No fix for the state saves much: sharding gains little, and another optimizer trains differently."
        yield Diagnosis("note", optimizer.site, message, "")
    elif under_trainer(usage.trace):
        fix = f"{_FOR_TRAINER}\n{launch_comment(evidence.run, usage.replicas)}"
        yield Diagnosis(severity, optimizer.site, message + ".", fix, stateless)
    else:
        fix = port_code(evidence.run, usage, bucket_view=True, sharded=True)
        yield Diagnosis(severity, optimizer.site, message + ".", fix, port.sharded)


def _momentum_only(usage: Usage, optimizer: Optimizer) -> Change:
    def change(blocks: Blocks) -> Blocks:
        blocks = blocks[~(usage.rows(blocks) & (blocks["category"] == "optimizer-temporary"))]
        return optimizer_scaled(usage, sum(optimizer.parameter_sizes) / optimizer.state_bytes)(blocks)

    return change


RULE = Rule("optimizer-state-on-gpu0", "memory", check, ports_to="DDP")
