"""Measures this machine's kernels, host and links, for later simulations to use."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dpdoctor.commands.settings import check_platform, link_between
from dpdoctor.errors import DpdoctorError
from dpdoctor.hardware.gpus import nearest_model
from dpdoctor.launch.nvml import Nvml
from dpdoctor.launch.probing import ProbeFailed, ProbeHung, probing
from dpdoctor.launch.visibility import visible_physical_gpus
from dpdoctor.record.calibration import CALIBRATION_FORMAT, Calibration, PeerCopy
from dpdoctor.record.physical_gpus import PhysicalGpu
from dpdoctor.units import counted, format_size

# Importing torch and starting CUDA on every GPU can take long on a cold machine.
_START_SECONDS = 180.0
# After this many the machine is known to be broken, and each further pair would cost the whole time limit.
_MAX_ENDED_COPIES = 4
_ELSEWHERE = "Run it on the machine that you train on, and bring the file here."


def calibrate(timeout: float, progress: Callable[[str], None]) -> Calibration:
    """`timeout` is how long one pair's copies may take."""
    check_platform()
    nvml = Nvml()
    gpus = [] if nvml.problem else visible_physical_gpus(nvml.physical_gpus())
    for index, gpu in enumerate(gpus):
        if gpu.is_busy:
            raise DpdoctorError(
                f"Another job holds {format_size(gpu.used_bytes or 0)} of GPU {index}, which would spoil the times.",
                "Wait for it, or leave that GPU out of CUDA_VISIBLE_DEVICES.",
            )
    progress("timing the kernels and the host")
    calibration = _one_gpu(gpus)
    if calibration.gpus > 1:
        progress(f"copying a pattern between each pair of {counted(calibration.gpus, 'GPU')}")
        calibration.copies = _copies(calibration.gpus, timeout)
        # NCCL refuses one GPU twice, and would hang where the copies do.
        if not calibration.shares_one_gpu and not calibration.is_broken:
            progress("timing NCCL's all-reduce")
            calibration = replace(calibration, **_ring(calibration.gpus, timeout))
    return calibration


def _one_gpu(gpus: list[PhysicalGpu]) -> Calibration:
    fields: dict[str, Any] = {}
    try:
        with probing("one-gpu") as next_result:
            while (result := next_result(_START_SECONDS)) is not None:
                fields |= result
    except ProbeHung:
        raise DpdoctorError(f"GPU 0 did not answer within {_START_SECONDS:g} s.", "Check it with nvidia-smi.") from None
    except ProbeFailed as error:
        raise DpdoctorError(f"GPU 0 could not be timed: {error}") from None
    if not fields:
        raise DpdoctorError("torch finds no GPU here, so there is nothing to calibrate.", _ELSEWHERE)
    model = nearest_model(fields["gpu_name"], tuple(fields.pop("capability")), fields.pop("memory_bytes"))
    return Calibration(CALIBRATION_FORMAT, gpu_model=model.key, link=link_between(gpus, model), **fields)


def _copies(gpus: int, timeout: float) -> list[PeerCopy]:
    """Try every pair. One that hangs or fails ends its process, and the rest go on in a new one."""
    pairs = list(itertools.permutations(range(gpus), 2))
    copies: list[PeerCopy] = []
    for _ in range(_MAX_ENDED_COPIES):
        left = pairs[len(copies) :]
        if not left:
            break
        with probing("copies", left) as next_result:
            _start(next_result)
            try:
                for pair in left:
                    copies.append(PeerCopy(*pair, **next_result(timeout) or {}))
            except ProbeHung:
                copies.append(PeerCopy(*pair, "hung", message=f"It did not end within {timeout:g} s."))
            except ProbeFailed as error:
                copies.append(PeerCopy(*pair, "failed", message=str(error)))
    return copies + [PeerCopy(*pair, "untried") for pair in pairs[len(copies) :]]


def _ring(gpus: int, timeout: float) -> dict[str, Any]:
    with probing("ring", gpus) as next_result:
        _start(next_result)
        # NCCL takes some seconds to connect each GPU.
        limit = timeout * gpus
        try:
            return next_result(limit) or {}
        except ProbeHung:
            return {"ring_problem": f"did not end within {limit:g} s"}
        except ProbeFailed as error:
            return {"ring_problem": f"failed with {error}"}


def _start(next_result: Callable[[float], object]) -> None:
    """Wait for CUDA to start. A failure here is no fault of a link."""
    try:
        next_result(_START_SECONDS)
    except (ProbeHung, ProbeFailed) as error:
        reason = str(error) or f"no answer within {_START_SECONDS:g} s"
        raise DpdoctorError(f"CUDA did not start on every GPU: {reason}", "Check them with nvidia-smi.") from None
