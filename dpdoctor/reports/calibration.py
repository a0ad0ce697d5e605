"""Builds the report of `dpdoctor calibrate`."""

from __future__ import annotations

from dpdoctor.hardware import probes
from dpdoctor.hardware.costs import host_factors
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.record.calibration import Calibration
from dpdoctor.reports.view import Heading, Paragraph, Part, Sentence, Table, Verdict, paragraph, present
from dpdoctor.units import counted, format_seconds

_OUTCOMES = {"wrong": "arrived with wrong values", "hung": "hung", "failed": "failed"}
_ADVICE = (
    "Training on several GPUs hangs or computes wrong values on such a machine. The usual cause is PCIe's access "
    "control (ACS) or the IOMMU: turn them off in the BIOS, or boot with iommu=pt. Until then, train with one process "
    "for each GPU and NCCL_P2P_DISABLE=1. That variable does not mend copies within one process."
)


def parts(calibration: Calibration, path: str) -> list[Part]:
    shown = f"one {calibration.gpu_name} shown as {calibration.gpus}"
    gpus = shown if calibration.shares_one_gpu else f"{calibration.gpus} × {calibration.gpu_name}"
    return present(
        Heading([f"MEASURED on {gpus}", f"torch {calibration.torch}"]),
        _verdict(calibration),
        _times(calibration),
        _speeds(calibration),
        paragraph(f"Saved in {path}. To predict for this machine anywhere, add --calibration {path}."),
    )


def _verdict(calibration: Calibration) -> Verdict | Paragraph:
    copies = calibration.copies
    if broken := [copy for copy in copies if copy.is_broken]:
        reasons = [f"GPU {x.source} to GPU {x.target} {_OUTCOMES[x.outcome]}. {x.message}".strip() for x in broken]
        if untried := sum(copy.outcome == "untried" for copy in copies):
            reasons.append(f"{counted(untried, 'further pair')} went untried.")
        return Verdict(f"Copies between GPUs are broken, in {len(broken)} of {len(copies)} pairs.", [*reasons, _ADVICE])
    if calibration.ring_problem:
        advice = "Set NCCL_DEBUG=INFO in a training run to see why, and try NCCL_P2P_DISABLE=1."
        return Verdict(f"Copies between GPUs work, but NCCL's all-reduce {calibration.ring_problem}.", [advice])
    if not copies:
        return Paragraph([Sentence("There is one GPU, so no link was checked or measured.")])
    shared = ["The devices are one GPU, so this says nothing about a link."] * calibration.shares_one_gpu
    return Verdict(f"A known pattern arrived whole in all {len(copies)} copies between GPUs.", shared)


def _times(calibration: Calibration) -> Table:
    found = sorted(probes.factors(calibration.kernels, MODELS[calibration.gpu_model]).items())
    rows = [[f"{group} kernels", f"{factor:.2f}×"] for group, factor in found]
    threads = zip(("forward passes and optimizers", "backward passes"), host_factors(calibration), strict=True)
    rows += [[f"the host, in {what}", f"{factor:.2f}×"] for what, factor in threads]
    notes = [f"Above 1× is slower than dpdoctor takes a {calibration.gpu_model} and its host to be."]
    if "plan" in calibration.host:
        notes.append(f"cuDNN plans a convolution in {format_seconds(calibration.host['plan'])} in a new thread.")
    return Table("Time against the cost model", ["", ""], rows, range(1, 2), notes=notes)


def _speeds(calibration: Calibration) -> Table:
    speeds: dict[str, float | None] = {f"upload from {name} memory": x for name, x in calibration.uploads.items()}
    lacks_access = any(copy.peer_access is False for copy in calibration.copies)
    route = "without peer access" if lacks_access else f"over {calibration.link}"
    speeds[f"slowest copy between GPUs, {route}"] = calibration.slowest_copy
    speeds["NCCL's all-reduce, bus bandwidth"] = calibration.ring_bytes_per_second
    rows = [[name, f"{speed / 1e9:,.1f} GB/s"] for name, speed in speeds.items() if speed]
    return Table("Links", ["", ""], rows, range(1, 2))
