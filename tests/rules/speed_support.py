"""What the speed rules' tests share."""

import copy

from dpdoctor.analysis.phases import summarize_phases
from dpdoctor.rules.engine import diagnose
from tests.support import assert_one_step_time, profile_file, write_script


def write_and_run(folder, source, *args, **options):
    """Returns the script's path and its run on two GPUs joined by PCIe, which must not fail."""
    path = write_script(folder, source)
    return path, run_well(path, *args, **options)


def run_well(path, *args, **options):
    run = profile_file(path, *args, **{"gpus": 2, "link": "pcie5", **options})
    assert run.script.error is None, run.script.error
    return run


def rediagnosed(run, change):
    """The findings for a copy of the record that `change` has altered."""
    run = copy.deepcopy(run)
    run.findings = []
    change(run)
    diagnose(run)
    assert not [note for note in run.notes if "bug" in note]
    assert_one_step_time(run)
    return run


def as_if_measured(run):
    """Leave only what real GPUs give: times, allocations and layers, but no ops."""
    for trace in run.processes:
        for span in trace.spans:
            span.work = None


def change_times(run, phase, change):
    """Call `change` on each span of this phase, and sum the phases again."""
    for span in run.processes[0].spans:
        if span.phase == phase:
            change(span)
    run.phases = summarize_phases(run)


def speed_rules(run):
    return [found.rule for found in run.findings if found.kind == "speed"]
