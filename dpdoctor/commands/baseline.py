"""Repeats a baseline's set-up, and refuses another before the script runs."""

from __future__ import annotations

import os
from typing import Any

from dpdoctor.analysis.gate import SAVE_A_BASELINE, unlike_baseline
from dpdoctor.analysis.skipping import searches_of
from dpdoctor.commands.assemble import setup_of
from dpdoctor.commands.profile import Runner
from dpdoctor.errors import BadInput
from dpdoctor.launch.excerpts import read_source
from dpdoctor.launch.target import Target
from dpdoctor.record.run import FORMAT, Run, Script
from dpdoctor.record.skipping import FIRST_STEPS


def settings_of(baseline: Run) -> dict[str, Any]:
    """Return the options that repeat the baseline's run, by their names in `Options`."""
    setup, options = baseline.setup, baseline.setup.options
    settings: dict[str, Any] = {
        "backend": baseline.backend,
        "link": setup.link,
        "network": setup.network,
        "calibration": setup.calibration,
        "shorten": setup.shorten,
        "real_values": setup.real_values,
        "whole_job": options is not None and options.whole_job,
        "searches": searches_of(baseline),
        "fake_missing": setup.fake_missing,
        "assume": tuple(setup.assume),
    }
    if baseline.backend == "simulated":
        settings["gpu_model"] = setup.gpu_model
        # A script that names its GPUs can take fewer than it is offered, and in a simulation also more.
        settings["gpus"] = max(len(baseline.devices), options.gpus if options else 1)
    elif not baseline.shares_one_gpu:
        settings["gpus"] = options.gpus if options and options.gpus_given else len(baseline.devices) or None
    if options is not None:
        settings["ranks"] = options.ranks
        settings["gpu_memory"] = tuple(options.gpu_memory)
        if options.steps_given:
            settings["steps"] = options.steps or "all"
    elif baseline.script.ending == "stopped":
        # An older file tells only how far its run went.
        settings["steps"] = baseline.steps
    elif baseline.steps > FIRST_STEPS:
        settings["steps"] = "all"
    return settings


def refuse_unlike(baseline: Run, runner: Runner, target: Target) -> None:
    """Raise `BadInput` if the planned run could not be held to the baseline."""
    setup = setup_of(runner.plan)
    setup.options = runner.run_options()
    unlike = unlike_baseline(Run(FORMAT, runner.plan.settings.backend, Script(target.argv), setup), baseline)
    options = baseline.setup.options
    alike = {len(baseline.devices), options.gpus if options else len(baseline.devices)}
    is_known = baseline.devices and not baseline.shares_one_gpu and not _names_its_gpus(target)
    if is_known and runner.plan.gpus not in alike:
        unlike.append(f"GPUs {len(baseline.devices)} then, {runner.plan.gpus} now")
    if unlike:
        raise BadInput(f"The baseline is from another set-up: {'; '.join(unlike)}.", SAVE_A_BASELINE)


def _names_its_gpus(target: Target) -> bool:
    """Return whether the script mentions CUDA_VISIBLE_DEVICES. Only a run shows how many GPUs it then takes."""
    return any("CUDA_VISIBLE_DEVICES" in read_source(path) for path in filter(os.path.isfile, target.user_paths))
