"""Runs a target, and diagnoses what was seen."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from dpdoctor.errors import DpdoctorError, ExitCode
from dpdoctor.hardware.gpus import MODELS
from dpdoctor.launch import runner
from dpdoctor.launch.nvml import Nvml
from dpdoctor.launch.target import Target
from dpdoctor.launch.torch_build import installed_torch
from dpdoctor.record.run import Run
from dpdoctor.units import counted
from dpdoctor.workflows.assemble import assemble
from dpdoctor.workflows.plan import Options, Plan, make_plan

Progress = Callable[[str], None]


def profile(target: Target, options: Options, progress: Progress, output: runner.Output = "inherit") -> Run:
    build = installed_torch() if target.uses_our_python else None
    if target.uses_our_python and build is None:
        raise DpdoctorError("torch is not installed beside dpdoctor.", "Install dpdoctor in the script's environment.")
    nvml = Nvml()
    plan = make_plan(options, target, None if nvml.problem else nvml.cards(), build)
    settings = plan.settings
    progress(_announcement(plan))

    job = runner.Job(target, settings, plan.environment, output, options.timeout)
    outcome = runner.run(job, nvml if settings.backend == "cuda" else None, lambda step: progress(f"step {step} done"))
    run = assemble(target, plan, outcome)
    if settings.backend == "cuda" and nvml.problem:
        run.notes.append(f"NVML is not available ({nvml.problem}), so contexts and other programs are unknown.")
    if settings.backend == "simulated" and settings.write_guard and ran_out_of_memory(run):
        progress("out of memory; running again with no limit, to see how much the step needs")
        _add_needs(run, dataclasses.replace(job, output="discard"), plan)

    # Imported here: pandas is slow to load, and a bad option should not wait for it.
    from dpdoctor.rules.engine import diagnose

    diagnose(run)
    return run


def _announcement(plan: Plan) -> str:
    settings = plan.settings
    if settings.backend == "cuda":
        return "measuring on this machine's GPUs"
    because = f", because {plan.reason}" if plan.reason else ""
    return f"simulating {counted(settings.gpus, 'GPU')} ({MODELS[settings.gpu_model].name}){because}"


def ran_out_of_memory(run: Run) -> bool:
    return run.script.error is not None and any(
        trace.out_of_memory and trace.error and "out of memory" in trace.error.message for trace in run.processes
    )


def _add_needs(run: Run, job: runner.Job, plan: Plan) -> None:
    # Two steps past the failure are enough: the optimizer's state has met the activations by then.
    steps = min(job.settings.steps or run.steps + 3, run.steps + 3)
    settings = dataclasses.replace(job.settings, unlimited=True, steps=steps)
    outcome = runner.run(dataclasses.replace(job, settings=settings), None, lambda step: None)
    unlimited = assemble(job.target, plan, outcome)
    if unlimited.script.ending in ("finished", "stopped"):
        for device, roomy in zip(run.devices, unlimited.devices, strict=False):
            device.needed_bytes = roomy.peak_allocated_bytes


def exit_code(run: Run) -> ExitCode:
    if run.script.ending == "interrupted":
        return ExitCode.INTERRUPTED
    if run.script.ending in ("failed", "timed-out"):
        return ExitCode.SCRIPT_FAILED
    return ExitCode.NOT_MEASURED if run.script.ending == "obstructed" or not run.highest_peak else ExitCode.DONE
