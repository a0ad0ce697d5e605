"""Turns the user's options and the machine's GPUs into the settings of a run."""

from __future__ import annotations

import itertools
import os
import sys
from dataclasses import dataclass, field
from typing import Literal

from dpdoctor.errors import BadInput, DpdoctorError
from dpdoctor.hardware.gpus import DEFAULT_MODEL, MODELS, GpuModel, covers, find_model, match_model, nearest_model
from dpdoctor.hardware.links import find_link
from dpdoctor.launch import host_memory
from dpdoctor.launch.target import Target
from dpdoctor.launch.torch_build import TorchBuild
from dpdoctor.record.assumptions import parse_assumption
from dpdoctor.record.calibration import Calibration
from dpdoctor.record.calibration_files import load_calibration
from dpdoctor.record.exchange import Settings, check_torch
from dpdoctor.record.limits import MAX_GPUS, MAX_RANKS
from dpdoctor.record.physical_gpus import PhysicalGpu
from dpdoctor.record.run import Backend
from dpdoctor.record.skipping import ALL_SKIPS, FIRST_STEPS
from dpdoctor.units import MIB, counted, format_size

DEFAULT_SIMULATED_GPUS = 4
_GPUS_IN_A_NODE = 8
# What a process takes of the host's memory once it has imported torch, and how many are started however little is free.
_PROCESS_BYTES = 512 * MIB
_PROCESSES_THAT_ALWAYS_FIT = 4


@dataclass(frozen=True)
class Options:
    backend: Literal["auto", "cuda", "simulated"] = "auto"
    gpus: int | None = None
    ranks: int | None = None
    gpu_model: str | None = None
    gpu_memory: tuple[int, ...] = ()
    link: str | None = None
    network: float | None = None
    # The path of its file, or the one that a baseline holds.
    calibration: str | Calibration | None = None
    steps: int | Literal["all"] | None = None
    shorten: int | None = None
    ignore: tuple[str, ...] = ()
    allow_writes: bool = False
    real_values: bool = False
    timeout: float | None = None
    fake_missing: bool = False
    assume: tuple[str, ...] = ()
    # These two repeat a baseline's run, and are no user's to give.
    whole_job: bool = True
    searches: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    settings: Settings
    environment: dict[str, str] = field(default_factory=dict)
    reason: str | None = None
    # How many the script is expected to see.
    gpus: int = 1


def check_platform() -> None:
    if sys.platform == "win32":
        raise DpdoctorError(
            "dpdoctor cannot run scripts on Windows.",
            "Use WSL: run `wsl --install`, and install dpdoctor and torch there. Saved runs open here too.",
        )


def make_plan(options: Options, target: Target, shown: list[PhysicalGpu] | None, build: TorchBuild | None) -> Plan:
    """Return the plan for a run. `shown` are the GPUs that CUDA shows, in its order, or None without NVML.

    `build` is None if the script's torch cannot be known beforehand.
    """
    gpus = _gpus_asked_for(options)
    calibration = load_calibration(options.calibration) if isinstance(options.calibration, str) else options.calibration
    asked_model = _model_asked_for(options, calibration)
    link = options.link or (calibration and calibration.link)
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = shown or []
    real_model = match_model(visible[0].name) if visible else None

    reason = None
    if options.backend == "auto":
        reason = _why_not_measure(options, gpus, visible, build, asked_model, real_model)
    backend: Backend = "simulated" if options.backend == "simulated" or reason else "cuda"
    # The real GPUs, unless the run is a prediction for others.
    real = visible[:gpus] if backend == "cuda" or asked_model is None else []
    model = asked_model or MODELS[DEFAULT_MODEL]
    if real and not asked_model:
        model = nearest_model(real[0].name, real[0].capability, real[0].total_bytes or 0)
    settings = Settings(
        backend=backend,
        gpu_model=model.key,
        unlisted_gpu=(real[0].name or "An unnamed GPU") if real and not real_model else None,
        link=find_link(link).name if link else link_between(real, model),
        network=options.network,
        calibration=calibration,
        steps=_steps(options),
        wait_for_optimizers=options.steps is None,
        skips=ALL_SKIPS if _covers_the_job(options) else None,
        searches=options.searches,
        write_guard=not options.allow_writes,
        shorten=options.shorten,
        limits=list(options.gpu_memory),
        user_paths=target.user_paths,
        fake_missing=options.fake_missing or bool(options.assume),
        assumptions=[*map(parse_assumption, options.assume)],
    )
    if build is not None:
        check_torch(build.version, settings.backend)
    if settings.backend == "cuda":
        _check_measurable(options, gpus, shown, build, asked_model, real_model)
        environment = _show_only(gpus, variable, None if shown is None else len(visible))
        return Plan(settings, environment, gpus=gpus or len(visible) or 1)

    for_ranks = options.ranks and min(options.ranks, _GPUS_IN_A_NODE)
    settings.gpus = gpus or for_ranks or (len(visible) if len(visible) > 1 else DEFAULT_SIMULATED_GPUS)
    settings.ranks = options.ranks
    settings.max_processes = max(_PROCESSES_THAT_ALWAYS_FIT, host_memory.available() // _PROCESS_BYTES)
    settings.gpus_are_fixed, settings.visible_at_launch = gpus is not None, variable
    settings.real_values = options.real_values
    if visible and not asked_model and not settings.limits:
        settings.limits = _room_on(visible, settings.gpus, model)
    return Plan(settings, reason=reason, gpus=settings.gpus)


def _model_asked_for(options: Options, calibration: Calibration | None) -> GpuModel | None:
    named = find_model(options.gpu_model) if options.gpu_model else None
    if calibration is None:
        return named
    measured = find_model(calibration.gpu_model)
    if named is not None and not covers(named, measured):
        raise BadInput(
            f"The calibration was measured on {measured.key}, not {named.key}.",
            "Leave out one of the two options.",
        )
    return measured


def _gpus_asked_for(options: Options) -> int | None:
    sizes = len(options.gpu_memory)
    if options.gpus is not None and not 1 <= options.gpus <= MAX_GPUS:
        raise BadInput(f"--gpus {options.gpus} is out of range.", f"Give 1 to {MAX_GPUS}.")
    if options.ranks is not None and not 1 <= options.ranks <= MAX_RANKS:
        raise BadInput(f"--ranks {options.ranks} is out of range.", f"Give 1 to {MAX_RANKS:,}.")
    if sizes > MAX_GPUS:
        raise BadInput(f"--gpu-memory has {sizes} sizes, and the limit is {MAX_GPUS} GPUs.", "Give one size for all.")
    if options.gpus is not None and sizes not in (0, 1, options.gpus):
        raise BadInput(
            f"--gpu-memory has {sizes} sizes for {counted(options.gpus, 'GPU')}.",
            "Give one size for all, or one for each.",
        )
    return sizes if sizes > 1 else options.gpus


def _steps(options: Options) -> int | None:
    if options.steps is not None:
        return None if options.steps == "all" else options.steps
    # A shortened epoch is for reaching the validation after it, and the first step after that.
    return max(FIRST_STEPS, (options.shorten or 0) + 1)


def _covers_the_job(options: Options) -> bool:
    # Without the write guard, the checkpoint of a skipped epoch would replace the user's own.
    return options.whole_job and options.steps is None and options.shorten is None and not options.allow_writes


def link_between(physical_gpus: list[PhysicalGpu], model: GpuModel) -> str:
    """Return the slowest link between any two, since a step waits for it. The model's stands in for an unknown one."""
    found = {first.nvlinks.get(second.uuid) for first, second in itertools.combinations(physical_gpus, 2)}
    if False in found:
        return model.pcie
    return "nvlink" if found == {True} else model.link


def _shown(physical_gpus: list[PhysicalGpu]) -> str:
    return counted(len(physical_gpus), "MIG instance" if physical_gpus[0].is_mig else "GPU")


def _why_not_measure(
    options: Options,
    gpus: int | None,
    visible: list[PhysicalGpu],
    build: TorchBuild | None,
    asked: GpuModel | None,
    real: GpuModel | None,
) -> str | None:
    if not visible:
        return "this machine shows no NVIDIA GPU"
    if len(visible) < (gpus or 2):
        return f"this machine shows only {_shown(visible)}"
    if build is not None and not build.has_cuda:
        return "this torch is a CPU build"
    if asked is not None and not covers(asked, real):
        return f"this machine's GPUs are {visible[0].name}, not {asked.key}"
    if options.ranks:
        return "--ranks asks for a simulation"
    if options.real_values:
        return "--values real asks for a simulation"
    for index, gpu in enumerate(visible[:gpus]):
        if gpu.is_busy:
            return f"another job holds {format_size(gpu.used_bytes or 0)} of GPU {index}"
    return None


def _check_measurable(
    options: Options,
    gpus: int | None,
    visible: list[PhysicalGpu] | None,
    build: TorchBuild | None,
    asked: GpuModel | None,
    real: GpuModel | None,
) -> None:
    instead = "Or predict with --backend simulated."
    if build is not None and not build.has_cuda:
        raise DpdoctorError(
            f"torch {build.version} is a CPU build, so it cannot use real GPUs.", f"Install a CUDA build. {instead}"
        )
    if visible is not None and gpus is not None and 0 < len(visible) < gpus:
        raise BadInput(f"This machine shows {_shown(visible)}, not {gpus}.", f"Ask for fewer. {instead}")
    if asked is not None and real is not None and not covers(asked, real):
        raise BadInput(f"This machine's GPUs are not {asked.key}.", f"Leave out --gpu-model. {instead}")
    if options.ranks:
        raise BadInput("--ranks is for simulated GPUs.", f"On real ones, give the launcher the number. {instead}")
    if options.real_values:
        raise BadInput("--values real is for simulated GPUs.", "Real ones always have real values.")


def _show_only(gpus: int | None, variable: str | None, count: int | None) -> dict[str, str]:
    if gpus is None or gpus == count:
        return {}
    entries = map(str, range(gpus)) if variable is None else variable.split(",")[:gpus]
    return {"CUDA_VISIBLE_DEVICES": ",".join(entries)}


def _room_on(physical_gpus: list[PhysicalGpu], gpus: int, model: GpuModel) -> list[int]:
    """Return each real GPU's free bytes. Any further simulated ones are like the first when it is idle."""
    spare = physical_gpus[0].total_bytes or model.memory_bytes
    free = [spare if gpu.free_bytes is None else gpu.free_bytes for gpu in physical_gpus] + [spare] * gpus
    return [max(size - model.context_bytes, 2 * MIB) for size in free[:gpus]]
