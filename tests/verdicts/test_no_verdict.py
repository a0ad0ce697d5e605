"""A run that did not train, or did not end well, gets no verdict in any output."""

import json
import sys
from dataclasses import replace

import pytest

from dpdoctor.analysis.gate import Limits, judge
from dpdoctor.analysis.problems import problem_of
from dpdoctor.api.result import Result
from dpdoctor.record.trace import Optimizer, OutOfMemory, ScriptError
from dpdoctor.reports import changes, formats
from tests.reports import saved_runs
from tests.support import MIB, dpdoctor, line_of, profile_file, profile_on, write_script
from tests.verdicts.outputs import CLEAN, NO_UPDATE, one_line, outputs, shown


def clean():
    run = saved_runs.measured()
    run.findings, run.outlook, run.imbalance = [], None, 1.0
    for device in run.devices:
        device.context_bytes = 500 * MIB
    return run


def ending(how, error=None):
    def change(run):
        run.script.ending, run.script.error = how, error

    return change


def unsupported(how):
    def change(run):
        run.script.ending = how
        run.processes[0].obstacle = ScriptError("NotSimulated", "dpdoctor cannot simulate CUDA graphs.", "a.py", 1)

    return change


def no_step(run):
    run.steps = 0


def idle_second_optimizer(run):
    trace = run.processes[0]
    trace.optimizers = [*trace.optimizers, Optimizer("AdamW", None, parameter_sizes=[4])]


def caught_out_of_memory(run):
    trace = run.processes[0]
    trace.out_of_memory = OutOfMemory(0, MIB, None)
    trace.observations = replace(trace.observations, out_of_memory_raised=True)


def test_a_whole_run_gets_the_words_that_the_others_must_not():
    run = clean()
    # As cuDNN does when it tries an algorithm.
    run.processes[0].out_of_memory = OutOfMemory(0, MIB, None)
    texts = outputs(run)
    assert [len(set(CLEAN.findall(texts[name]))) for name in ("terminal", "markdown", "html")] == [3, 3, 3]
    assert json.loads(texts["json"])["problem"] is None and Result(run).problem is None


@pytest.mark.parametrize(
    ("change", "cause", "said", "code"),
    [
        (ending("failed", ScriptError("KeyError", "x", "a.py", 1)), "script-failed", "The script failed at a.py:1", 3),
        (ending("interrupted"), "interrupted", "Interrupted", 130),
        (ending("timed-out"), "timed-out", "The time limit of --timeout ended the run", 3),
        (unsupported("obstructed"), "unsupported", "cannot simulate CUDA graphs", 4),
        (unsupported("finished"), "unsupported", "The script caught the error and went on", 4),
        (no_step, "no-step", "No training step was seen", 4),
        (idle_second_optimizer, "no-update", "AdamW never stepped", 4),
        (caught_out_of_memory, "out-of-memory-caught", "ran out of memory and went on", 1),
    ],
)
def test_every_output_says_why_there_is_no_verdict(change, cause, said, code):
    run = clean()
    change(run)
    for name, text in outputs(run).items():
        assert said in text and not CLEAN.search(text), name
        assert ("script failed" in text) == (cause == "script-failed"), name
    assert json.loads(formats.text_of(run, "json"))["problem"]["cause"] == cause
    assert said in Result(run).problem
    assert judge(run, Limits(max_imbalance=9), None).exit_code == code
    assert judge(clean(), Limits(max_imbalance=9), run).exit_code == 2, "it is no baseline either"
    compared = shown(changes.report("a.json", clean(), "b.json", run))
    assert f"b.json: {problem_of(run).headline}" in compared and "highest peak" not in compared


def test_a_finding_is_not_gone_because_the_later_run_ended_early():
    before, after = saved_runs.measured(), clean()
    assert "gone" in shown(changes.report("a.json", before, "b.json", after))
    no_step(after)
    compared = shown(changes.report("a.json", before, "b.json", after))
    assert "not seen" in compared and "gone" not in compared


SKIPS_A_BATCH = """
    model = nn.DataParallel(nn.Linear(8, 8)).cuda()
    for rows in (4, 2**23, 4):
        try:
            model(torch.randn(rows, 8, device="cuda")).sum().backward()
        except torch.cuda.OutOfMemoryError:
            print("skipped")
"""


def test_a_caught_out_of_memory_error_is_the_headline(backend, tmp_path):
    script = write_script(tmp_path, SKIPS_A_BATCH)
    run, done = profile_on(backend, script, gpus=2, options=("--gpu-memory", "200MiB"))
    report = one_line(done.stderr)
    assert (done.returncode, run.steps, run.problem.cause) == (0, 2, "out-of-memory-caught")
    assert run.problem.line == line_of(script, "backward") and "--gpu-memory set that limit" in report
    assert report.index("ran out of memory and went on") < report.index("peak") and not CLEAN.search(report)
    assert backend == "cuda" or run.devices[0].needed_bytes > 512 * MIB


def test_training_that_dies_behind_a_pipe_has_failed(tmp_path):
    write_script(tmp_path, "nn.Linear(8, 8).cuda()(torch.ones(8).cuda()).sum().backward()\nraise KeyError('label')")
    done = dpdoctor(
        "profile", "--backend", "simulated", "--", "sh", "-c", f"{sys.executable} train.py | cat", cwd=tmp_path
    )
    assert done.returncode == 3 and "The script failed at train.py:5" in done.stdout


def test_an_optimizer_that_steps_through_another_or_was_thrown_away_is_not_idle(tmp_path):
    source = """
        class Sharpness(torch.optim.Optimizer):
            def __init__(self, parameters):
                super().__init__(parameters, {})
                self.base = torch.optim.SGD(self.param_groups, 0.1)
                self.param_groups = self.base.param_groups
        model = nn.Linear(8, 8).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        optimizer = Sharpness(model.parameters())
        for _ in range(3):
            model(torch.ones(8).cuda()).sum().backward()
            optimizer.base.step()
        try:
            raise torch.cuda.OutOfMemoryError("not the allocator's")
        except RuntimeError as error:
            assert error.args == ("not the allocator's",)
    """
    run = profile_file(write_script(tmp_path, source), gpus=1)
    assert [optimizer.steps for optimizer in run.processes[0].optimizers] == [0, 0, 3] and problem_of(run) is None
    assert run.processes[0].observations.out_of_memory_raised
    for optimizer in run.processes[0].optimizers:
        optimizer.delegates = None
    assert problem_of(run) is None, "nor in a file from before that was recorded"


def test_fit_approves_no_batch_without_the_optimizers_state():
    done = dpdoctor("fit", "--gpus", 2, "--json", "-", NO_UPDATE, "swallow", "{batch}")
    assert (done.returncode, json.loads(done.stdout)["batch"]) == (4, None)
    assert "never stepped" in one_line(done.stderr) and "no batch is known to fit" in one_line(done.stderr)


def test_fit_does_not_count_a_batch_that_was_skipped_for_want_of_memory(tmp_path):
    script = write_script(tmp_path, SKIPS_A_BATCH)
    done = dpdoctor("fit", "--gpus", 2, "--gpu-memory", "200MiB", "--json", "-", script, "{batch}")
    assert (done.returncode, json.loads(done.stdout)["batch"]) == (3, None)


def test_fit_says_when_its_batch_never_trained():
    fit = saved_runs.fit()
    assert "The largest batch that fits" in formats.text_of(fit, "markdown")
    fit.run.steps = 0
    text = formats.text_of(fit, "markdown")
    assert "The largest batch that fits" not in text and "says nothing of the batch that training can take" in text
