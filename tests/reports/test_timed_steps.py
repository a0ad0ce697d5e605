"""The step's time and its note, from runs with light steps that were recorded on one H200."""

import statistics

import pytest

from dpdoctor.analysis.devices import merge_devices
from dpdoctor.analysis.phases import summarize_phases
from dpdoctor.commands.killed_ranks import name_cublas_workspaces
from dpdoctor.record.files import load_run
from dpdoctor.record.light_steps import LightStep, LightSteps
from dpdoctor.reports.timed_steps import source_of_times
from tests.reports import saved_runs
from tests.rules.speed_support import rediagnosed
from tests.support import DATA, MIB


def recorded(name):
    return load_run(DATA / "timed" / f"{name}.json.gz")


def test_the_phases_add_up_to_the_light_steps_mean():
    run = recorded("language_model")
    seconds = sorted(step.seconds for step in run.processes[0].light.steps[1:])
    assert sum(phase.seconds for phase in summarize_phases(run)) == pytest.approx(
        statistics.fmean([*seconds[:-1], seconds[-2]])
    )
    assert source_of_times(run) == [
        "Timed in steps 8 to 17, with dpdoctor's hooks off. The phases' shares are from steps 3 and 4."
    ]


def test_a_pause_changes_neither_the_step_nor_the_shares_and_the_wait_for_data_is_the_light_steps():
    run = recorded("straggler_none")
    trace = run.processes[0]
    trace.light.steps = [LightStep(step, 5.0 if step == 12 else 0.1, 0.06) for step in range(7, 20)]
    next(span for span in trace.spans if (span.step, span.phase) == (3, "optimizer")).seconds += 5
    phases = {phase.name: phase.seconds for phase in summarize_phases(run)}
    assert (sum(phases.values()), phases["data"]) == pytest.approx((0.1, 0.06))
    assert phases["optimizer"] < 0.004


def test_a_step_counts_only_if_it_was_light_in_every_rank():
    run = recorded("straggler_none")
    other = run.processes[1].light
    other.steps = [step for step in other.steps if not 10 <= step.step < 30]
    assert source_of_times(run)[0].startswith("Timed in steps 8, 9 and 31 to 38,")


def test_a_run_without_light_steps_says_why_and_an_older_file_says_nothing():
    run = saved_runs.measured()
    assert source_of_times(run) == []
    run.processes[0].light = LightSteps()
    assert "with dpdoctor's hooks on. The run was too short" in source_of_times(run)[0]


def test_a_saving_is_whole_though_the_last_recorded_output_is_never_seen_to_be_freed():
    (found,) = (x for x in rediagnosed(recorded("language_model"), lambda run: None).findings if x.kind == "memory")
    # What the cure saved on the real GPU.
    assert found.saves_bytes == pytest.approx(3250 * MIB, rel=0.01)


def test_a_killed_process_has_the_workspaces_that_it_would_have_found():
    trace = recorded("language_model").processes[0]
    whole = [device.at_peak for device in merge_devices([trace])]
    for block in trace.blocks:
        block.role = None if block.role == "workspace" else block.role
    assert [device.at_peak for device in merge_devices([trace])] != whole
    trace.ending = "running"
    name_cublas_workspaces([trace])
    assert [device.at_peak for device in merge_devices([trace])] == whole
