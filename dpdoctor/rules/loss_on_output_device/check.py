"""The loss is computed on one GPU, from the outputs of all."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.fix_text import at, comment
from dpdoctor.analysis.usage import Usage, under_trainer
from dpdoctor.record.basics import Site
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.dp.memory.loss import loss_inside, loss_on, loss_outputs, loss_rows
from dpdoctor.units import format_shape, format_size

# A loss with these in it compares samples with each other, so a chunk's loss is not a part of the whole.
_ACROSS_SAMPLES = {"Mm", "Addmm", "Cdist", "EuclideanDist", "Pdist", "Sort", "NativeBatchNorm", "CudnnBatchNorm"}
_MAX_SITES = 3

_FOR_TRAINER = comment(
    'Have the model\'s forward take `labels` and return only {"loss": loss} in training. label_smoothing_factor, '
    "compute_loss_func and a compute_loss of your own all take the loss out of the replicas: move it into forward."
)

_EXAMPLE = """\
class WithLoss(torch.nn.Module):
    def __init__(self, net, criterion):
        super().__init__()
        self.net, self.criterion = net, criterion

    def forward(self, inputs, targets):
        loss = self.criterion(self.net(inputs), targets)
        count = {count}
        return torch.where(count > 0, loss * count, 0)[None], count[None]

with_loss = torch.nn.DataParallel(
    WithLoss(model.module, criterion), model.device_ids, model.output_device)
# In each step, with the targets left on the host:
sums, counts = with_loss(inputs, targets)
loss = sums.sum() / counts.sum()"""


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for usage in evidence.usages:
        outputs = loss_outputs(usage.typical)
        if not outputs or _compares_samples(usage):
            continue
        blocks = evidence.timeline.blocks
        gathered, of_loss = loss_rows(blocks, usage, usage.typical)
        if not evidence.could_matter(blocks.loc[gathered | of_loss, "size"].sum(), usage):
            continue
        what_if = loss_inside(usage)
        severity = evidence.memory_severity(evidence.timeline.saving(what_if))
        if severity is None:
            continue
        loss = blocks[of_loss]
        forward = loss[(loss["phase"] == "loss") & (loss["line"] > 0)].sort_values("size", ascending=False)
        sites = [Site(file, line) for file, line in zip(forward["file"], forward["line"], strict=True)]
        largest = max(outputs, key=lambda output: output.bytes)
        where = evidence.gpu(usage, largest.device or 0)
        message = (
            f"Every GPU's output ({format_shape(largest.shape.sizes)}, {format_size(sum(o.bytes for o in outputs))}) "
            f"is gathered on {where}, and the loss and its gradient make {format_size(loss['size'].sum())} more "
            f"there. Computed inside the wrapper, each GPU holds only its share. "
            f"{_about_output_device(evidence, usage)}"
        )
        fix = _FOR_TRAINER if under_trainer(usage.trace) else _fix(usage, sites)
        yield Diagnosis(severity, sites[0] if sites else usage.typical.site, message, fix, what_if, usage=usage)


def _fix(usage: Usage, sites: list[Site]) -> str:
    prose = (
        f"Move the loss{at(*sorted(set(sites))[:_MAX_SITES])} into the wrapped module's forward, with its casts, masks "
        "and reshapes unchanged. Pass in the tensors that it reads, shaped so that they split by sample. Return each "
        "GPU's sum of the loss's terms and their count, and for a mean divide the two totals outside."
    )
    output, *others = loss_outputs(usage.typical)
    # The example cannot count the terms of a loss that picks some out, as with a mask.
    selects = any("Index" in op or "Masked" in op for op in output.loss_ops)
    if others or selects or output.loss_reduction != "mean" or usage.wrapper.dim:
        return comment(prose)
    count, over = "loss.new_tensor(len(inputs))", "samples"
    if output.ignored_target is not None:
        kept, over = f"targets != {output.ignored_target}", f"targets other than {output.ignored_target}"
        count = f"self.criterion.weight[targets[{kept}]].sum()" if output.weighs_classes else f"({kept}).sum()"
    prose += f" The example applies where the whole loss is criterion(model(inputs), targets), a mean over {over}."
    return f"{comment(prose)}\n{_EXAMPLE.format(count=count)}"


def _compares_samples(usage: Usage) -> bool:
    return any(_ACROSS_SAMPLES.intersection(output.loss_ops) for output in loss_outputs(usage.typical))


def losses_across_samples(evidence: Evidence) -> Iterator[Site]:
    """The calls whose loss would be a finding, if it could be moved."""
    for usage in filter(_compares_samples, evidence.usages):
        if usage.typical.site and evidence.memory_severity(evidence.timeline.saving(loss_inside(usage))):
            yield usage.typical.site


def _about_output_device(evidence: Evidence, usage: Usage) -> str:
    now = loss_outputs(usage.typical)[0].device
    other = next(device for device in reversed(usage.typical.devices) if device != now)
    peak = max(evidence.timeline.peaks(loss_on(usage, other)))
    return f"Setting output_device={other} would only move them: the highest peak would be {format_size(peak)}."


RULE = Rule("loss-on-output-device", "memory", check)
