"""What dpdoctor or one of its options caused is not put down to the script, and the script's own errors are."""

import json
from dataclasses import replace

import pytest

from dpdoctor.analysis.imbalance import excesses
from dpdoctor.analysis.problems import problem_of
from dpdoctor.commands.profile import profile
from dpdoctor.commands.settings import Options
from dpdoctor.launch.target import parse_target
from dpdoctor.record.basics import Site
from dpdoctor.record.run import Finding, RunOptions
from dpdoctor.record.trace import Guess, ScriptError
from dpdoctor.reports import formats
from dpdoctor.tracker.error_origin import own_fault
from dpdoctor.tracker.exit_handler import describe_error
from tests.reports import saved_runs
from tests.support import dpdoctor, line_of, write_script
from tests.verdicts.outputs import NO_UPDATE, one_line, outputs


def failed_with(error, guesses=(), shortened=None):
    run = saved_runs.predicted()
    run.findings, run.script.ending, run.script.error = [], "failed", error
    run.setup.shorten, run.setup.options = 3, RunOptions(4, False, [], 5, False)
    trace = run.processes[0]
    trace.guesses, trace.observations = list(guesses), replace(trace.observations, shortened=shortened)
    return run


def error(kind, message="", **more):
    return ScriptError(kind, message, "a.py", 9, **more)


NUMBER, BRANCH = (Guess(kind, "", Site("a.py", 8)) for kind in ("number", "branch"))
SHAPE = Guess("shape", "nonzero", Site("a.py", 2), lengths=[137])


@pytest.mark.parametrize(
    ("raised", "evidence", "cause"),
    [
        (error("IndexError"), {}, "script-failed"),
        (error("IndexError"), {"shortened": "epoch"}, "shorten"),
        (error("ZeroDivisionError"), {"shortened": "length"}, "shorten"),
        (error("NameError"), {"shortened": "length"}, "script-failed"),
        (error("ModuleNotFoundError"), {"shortened": "epoch"}, "script-failed"),
        (error("ValueError", deciding_lines=[8]), {"guesses": [BRANCH]}, "made-up-values"),
        (error("ValueError", deciding_lines=[7]), {"guesses": [BRANCH, NUMBER]}, "script-failed"),
        (error("AssertionError", decided_by_a_float=True), {"guesses": [NUMBER]}, "made-up-values"),
        (error("AssertionError", decided_by_a_float=True), {}, "script-failed"),
        (error("RuntimeError", "size 137 does not match 256"), {"guesses": [SHAPE]}, "made-up-values"),
        (error("RuntimeError", "size 1370 does not match 256"), {"guesses": [SHAPE]}, "script-failed"),
        (error("RuntimeError", "CUDA error: invalid device ordinal"), {}, "gpus"),
        (ScriptError("SIGSEGV", ""), {}, "native-code"),
        (ScriptError("SIGKILL", ""), {}, "script-failed"),
    ],
)
def test_dpdoctor_is_named_only_on_evidence(raised, evidence, cause):
    problem = problem_of(failed_with(raised, **evidence))
    assert problem.cause == cause and ("script failed" in problem.headline) == (cause == "script-failed")


def test_a_mistake_that_a_rule_found_or_a_crash_on_real_gpus_is_the_scripts():
    explained = failed_with(error("RuntimeError"), shortened="epoch")
    explained.findings = [Finding("rule", "correctness", "error", "predicted", None, None, "", "")]
    measured = replace(failed_with(ScriptError("SIGSEGV", "")), backend="cuda")
    assert problem_of(explained).cause == problem_of(measured).cause == "script-failed"


def test_a_kill_under_real_values_may_be_the_hosts_memory():
    run = failed_with(ScriptError("SIGKILL", ""))
    run.setup.real_values = True
    assert "--values real may be the cause" in problem_of(run).headline


@pytest.mark.parametrize(
    ("source", "lines", "by_a_float"),
    [
        ("loss = 9.0\nif loss > 5:\n    raise ValueError", [2], True),
        ("loss, step = 9.0, 2\nif step == 2:\n    raise ValueError(loss)", [2], False),
        ("score = 0.1\nassert (\n    score > 0.5\n)", [3], True),
        ("total = 0.0\n1 / total", [2], True),
        ("loss = 9.0\nif loss > 5:\n    misspelt", [], False),
    ],
)
def test_the_condition_behind_an_error_is_recorded(tmp_path, source, lines, by_a_float):
    path = tmp_path / "train.py"
    path.write_text(source)
    with pytest.raises((ValueError, AssertionError, ZeroDivisionError, NameError)) as caught:
        exec(compile(source, str(path), "exec"), {})
    described = describe_error(caught.value)
    assert (described.deciding_lines, described.decided_by_a_float) == (lines, by_a_float)


@pytest.mark.parametrize(("kind", "is_ours"), [(TypeError, True), (RecursionError, False), (MemoryError, False)])
def test_an_error_that_can_come_in_any_frame_is_not_dpdoctors(kind, is_ours):
    with pytest.raises(TypeError) as caught:
        excesses(saved_runs.measured().devices[0], None)
    assert bool(own_fault(kind().with_traceback(caught.tb))) == is_ours


VALID = """
    model = nn.DataParallel(nn.Linear(1024, 1024)).cuda()
    losses = []
    for x in torch.utils.data.DataLoader(torch.randn(2048, 1024), 256):
        loss = model(x).square().mean()
        loss.backward()
        losses.append(loss.item())
"""


@pytest.mark.parametrize(
    ("last", "options", "said"),
    [
        ("print(losses[7])", {"shorten": 2}, "--shorten may be the cause"),
        ("value = losses[0]\n    assert 0.333 < value < 0.334", {}, "a made-up value may be the cause"),
        (
            "import sys\n    sys.modules['dpdoctor.backends.simulated.machine'].machine.storages = None\n    x.cuda()",
            {},
            "dpdoctor's own code raised",
        ),
        (
            "raise OSError(28, 'No space left on device')",
            {},
            "a full scratch disk may be the cause",
        ),
    ],
    ids=["shorten", "values", "own-code", "scratch"],
)
def test_a_script_that_dpdoctor_broke(tmp_path, last, options, said):
    script = write_script(tmp_path, f"{VALID}    {last}\n")
    run = profile(parse_target([str(script)]), Options("simulated", 2, steps="all", **options), lambda text: None)
    assert problem_of(run).line == line_of(script, last.rpartition("\n")[2].strip())
    for name, text in outputs(run).items():
        assert said in text and "script failed" not in text, name


def compare(*words, cwd=None):
    done = dpdoctor("compare", "--backend", "simulated", "--gpus", 2, "--json", "-", *words, cwd=cwd)
    return json.loads(done.stdout), done.returncode, one_line(done.stderr)


def test_compare_shows_a_crash_that_comes_before_the_wrapper(tmp_path):
    write_script(tmp_path, "net = nn.Linear(8, 8).cuda()\nopen('missing.csv')\nnn.DataParallel(net)")
    result, code, report = compare("train.py", cwd=tmp_path)
    assert (code, result["refusal"], result["verdict"]) == (3, None, None)
    assert "The script failed at train.py:5" in report and "Traceback" in report and "missing.csv" in report


def test_compare_gives_no_verdict_on_a_script_that_never_updates():
    result, code, report = compare(NO_UPDATE, "quit")
    assert (code, result["verdict"], list(result["runs"])) == (4, None, ["dp"]) and "never stepped" in report


def test_an_arm_that_compare_broke_is_not_the_scripts_failure(tmp_path):
    source = """
        class Loss(nn.Linear):
            def forward(self, x):
                return super().forward(x).sum()[None]
        model = nn.DataParallel(Loss(8, 8)).cuda()
        for _ in range(3):
            first, second = model(torch.randn(4, 8))
            (first + second).backward()
    """
    write_script(tmp_path, source)
    result, code, report = compare("--dp", "--single", "train.py", cwd=tmp_path)
    assert (code, result["runs"]["single"]["problem"]["cause"]) == (0, "strategy")
    assert "compare's change is the cause" in report and "script failed" not in report
    assert result["verdict"].endswith("one GPU could not be tried.")


@pytest.mark.parametrize("name", ["markdown", "html"])
def test_a_refusal_does_not_hide_a_crash(name):
    comparison = saved_runs.comparison()
    comparison.refusal, comparison.verdict = "The work differs.", None
    comparison.runs["dp"] = failed_with(error("KeyError"))
    assert "The script failed at a.py:9" in formats.text_of(comparison, name)


def test_an_arm_that_fails_as_the_script_does_is_the_scripts_failure():
    run = failed_with(error("KeyError"))
    run.setup.strategy = "ddp"
    assert "compare's change may be the cause" in problem_of(run).headline
    run.script.as_written = "fails-alike"
    assert problem_of(run).cause == "script-failed"
