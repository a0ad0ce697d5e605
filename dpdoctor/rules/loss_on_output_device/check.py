"""The loss is computed on one GPU, from the outputs of all."""

from __future__ import annotations

from collections.abc import Iterator

from dpdoctor.analysis.advice.loss_code import loss_inside_code
from dpdoctor.analysis.usage import Usage, under_trainer
from dpdoctor.record.basics import Site
from dpdoctor.rules.base import Diagnosis, Evidence, Rule
from dpdoctor.strategies.dp.memory.loss import loss_inside, loss_on, loss_outputs, loss_rows
from dpdoctor.units import MIB, format_shape, format_size

# A loss with these in it compares samples with each other, so a chunk's loss is not a part of the whole.
_ACROSS_SAMPLES = {"Mm", "Addmm", "Cdist", "EuclideanDist", "Pdist", "Sort", "NativeBatchNorm", "CudnnBatchNorm"}

_FOR_TRAINER = """\
# Have the model's forward take `labels` and return only {"loss": loss} in training.
# label_smoothing_factor, compute_loss_func and a compute_loss of your own all take
# the loss out of the replicas: move their work into forward.
TrainingArguments(..., label_smoothing_factor=0.0)"""


def check(evidence: Evidence) -> Iterator[Diagnosis]:
    for usage in evidence.usages:
        outputs = loss_outputs(usage.typical)
        if not outputs or _compares_samples(usage):
            continue
        blocks = evidence.timeline.blocks
        gathered, of_loss = loss_rows(blocks, usage, usage.typical)
        if not evidence.could_matter(blocks.loc[gathered | of_loss, "size"].sum(), usage):
            continue
        cure = loss_inside(usage)
        severity = evidence.memory_severity(evidence.timeline.saving(cure))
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
        fix = loss_inside_code(evidence.run, usage, largest, list(set(sites)))
        # Where the loss's own line moves them, the code above has dealt with it.
        targets = loss[loss["uploaded"] & (loss["size"] >= MIB) & ~loss["line"].isin([site.line for site in sites])]
        fix += "".join(f"\n# Line {line}: leave the targets on the host." for line in sorted(set(targets["line"])))
        fix = _FOR_TRAINER if under_trainer(usage.trace) else fix
        yield Diagnosis(severity, sites[0] if sites else usage.typical.site, message, fix, cure, usage=usage)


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
    return f"Setting output_device={other} would only move the pile: the highest peak would be {format_size(peak)}."


RULE = Rule("loss-on-output-device", "memory", check)
