"""A bug in the probe never surfaces as the script's error."""

import json

import pytest

from tests.support import ROOT, dpdoctor


@pytest.fixture(scope="module")
def sabotaged(tmp_path_factory):
    saved, script = tmp_path_factory.mktemp("faults") / "run.json", ROOT / "tests/probe/scripts/sabotaged.py"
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
        "ReplicaState", "Turns", "Validation", "Wrappers", "_BackwardPasses", "_Optimizers", "describe_results",
    }  # fmt: skip


def test_the_report_says_that_the_probe_failed(sabotaged):
    assert "dpdoctor's probe failed in" in " ".join(sabotaged[0].stdout.split())
