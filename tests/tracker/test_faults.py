"""A bug in the tracker never surfaces as the script's error."""

import json
from unittest import mock

import pytest

from dpdoctor.compat.frames import without_our_frames
from dpdoctor.tracker.exit_handler import ExitHandler, new_trace
from dpdoctor.tracker.session import Session
from tests.support import ROOT, dpdoctor


@pytest.fixture(scope="module")
def sabotaged(tmp_path_factory):
    saved, script = tmp_path_factory.mktemp("faults") / "run.json", ROOT / "tests/tracker/scripts/sabotaged.py"
    done = dpdoctor("profile", "--backend", "simulated", "--gpus", 2, "--steps", "all", "--json", saved, script)
    assert done.returncode == 0, done.stdout + done.stderr
    (printed,) = [line for line in (done.stdout + done.stderr).split("\n") if line.startswith('{"results"')]
    return done, json.loads(printed), json.loads(saved.read_text(encoding="utf-8"))


def test_the_script_gets_the_same_values_and_errors_whatever_fails(sabotaged):
    done, printed, run = sabotaged
    sound, *others = printed["results"]
    assert sound[3:] == ["ValueError", "TypeError", "RuntimeError", 0]
    assert others == [sound] * 21
    assert run["script"]["error"] is None and "Traceback" not in done.stderr


def test_the_faults_reach_every_kind_of_hook(sabotaged):
    owners = {name.partition(".")[0] for name in sabotaged[1]["failed"]}
    assert owners >= {
        "Attributes", "Calls", "DirectCalls", "DroppedMoves", "Inspector", "Loaders", "Modules", "ModuleUse",
        "ReplicaState", "StepDetector", "Wrappers", "_LossPasses", "Optimizers", "describe_results",
    }  # fmt: skip


def test_the_report_says_that_the_tracker_failed(sabotaged):
    assert "dpdoctor's tracker failed in" in " ".join(sabotaged[0].stdout.split())


@pytest.mark.parametrize("debug", ["", "1"])
def test_a_hooks_traceback_is_shown_once_and_only_when_debugging(debug, monkeypatch, capfd):
    monkeypatch.setenv("DPDOCTOR_DEBUG", debug)
    session = Session(mock.Mock(skips=None), mock.Mock(), ExitHandler(None, new_trace()))
    hook = session.shielded(lambda: 1 / 0)
    assert [hook(), hook()] == [None, None] and len(session.trace.notes) == 1
    assert capfd.readouterr().err.count("lambda: 1 / 0") == int(debug or 0)


@pytest.mark.parametrize("debug", ["", "1"])
def test_the_scripts_traceback_keeps_dpdoctors_frames_only_when_debugging(debug, monkeypatch):
    monkeypatch.setenv("DPDOCTOR_DEBUG", debug)
    with pytest.raises(AttributeError) as raised:
        ExitHandler(None, None).finish("finished")
    assert (without_our_frames(raised.tb).tb_next is not None) == bool(debug)
