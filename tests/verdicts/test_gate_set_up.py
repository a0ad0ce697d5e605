"""`check` holds a script to the baseline's set-up, and says what the run did not reach."""

import json
from xml.etree import ElementTree

import pytest

from dpdoctor.analysis.gate import unlike_baseline
from dpdoctor.commands.baseline import settings_of
from dpdoctor.commands.check import plan_checks
from dpdoctor.commands.config import find_config
from dpdoctor.commands.settings import Options
from dpdoctor.commands.targets import Request
from dpdoctor.errors import BadInput
from dpdoctor.record.files import load_run
from tests.support import DATA, MIB, dpdoctor, peaks
from tests.verdicts.outputs import NO_UPDATE, one_line

SET_UP = (
    "--backend simulated --gpus 2 --gpu-model a100-40 --gpu-memory 1GiB --link nvlink --steps 3 --shorten 4".split()
)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    path = tmp_path_factory.mktemp("baseline") / "run.json"
    assert dpdoctor("profile", *SET_UP, "--json", path, NO_UPDATE, "train").returncode == 0
    return path


@pytest.fixture
def old_baseline(baseline, tmp_path):
    """As it was saved before the options were recorded."""
    run = json.loads(baseline.read_text())
    del run["setup"]["options"], run["setup"]["strategy"], run["problem"], run["not_reached"]
    (tmp_path / "old.json").write_text(json.dumps(run))
    return tmp_path / "old.json"


def plan(baseline, script=NO_UPDATE, **options):
    given = {"baseline": str(baseline)}
    return plan_checks(Request([str(script), "train"]), Options(**options), given, lambda text: None, "discard")


def test_an_optimizer_that_never_stepped_exits_with_4():
    done = dpdoctor("check", "--backend", "simulated", NO_UPDATE, "quit")
    assert done.returncode == 4 and "never stepped" in one_line(done.stdout) and "PASSED" not in done.stdout


def test_the_set_up_is_the_baselines_and_what_was_not_reached_is_repeated(baseline, tmp_path):
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    files = ["--json", tmp_path / "now.json", "--junit", tmp_path / "out.xml"]
    done = dpdoctor("check", "--baseline", baseline, *files, NO_UPDATE, "train", cwd=tmp_path, env=github)
    then, now = load_run(baseline), load_run(tmp_path / "now.json")
    assert done.returncode == 0 and (now.setup, now.steps, peaks(now)) == (then.setup, 3, peaks(then))
    assert "not reached: No validation was seen" in done.stdout and "stopped after 3 steps" in done.stdout
    assert now.not_reached == ["No validation was seen."]
    assert "::notice title=dpdoctor not reached::No validation was seen" in done.stdout
    assert "- not reached: No validation was seen" in (tmp_path / "summary").read_text()
    assert "No validation was seen" in ElementTree.parse(tmp_path / "out.xml").find(".//system-out").text


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"shorten": 2}, "--shorten 4 then, 2 now"),
        ({"steps": "all"}, "--steps 3 then, all now"),
        ({"gpus": 4}, "GPUs 2 then, 4 now"),
        ({"gpu_model": "t4"}, "model a100-40 then, t4 now"),
        ({"gpu_memory": (512 * MIB,)}, "--gpu-memory 1,024 MiB then, 512 MiB now"),
        ({"real_values": True}, "--values plausible then, real now"),
        ({"script": __file__}, "script no_update.py then"),
    ],
)
def test_another_set_up_is_refused_before_the_script_runs(baseline, options, said):
    with pytest.raises(BadInput, match=said):
        plan(baseline, **options)


def test_an_older_baseline_gives_what_it_knows(old_baseline):
    (check,) = plan(old_baseline, gpu_memory=(512 * MIB,))
    result = check.judge()
    assert (result.exit_code, result.run.steps) == (0, 3)
    with pytest.raises(BadInput, match="--shorten 4 then, 2 now"):
        plan(old_baseline, shorten=2)


@pytest.mark.parametrize(("name", "backend"), [("cuda", "cuda"), ("simulated_run", "simulated")])
def test_a_released_file_is_still_a_baseline(name, backend):
    run = load_run(DATA / "runs" / f"format1_{name}.json.gz")
    assert settings_of(run)["backend"] == backend and unlike_baseline(run, run) == []
    # The measured one is of one card shown as four, which --gpus 4 would not find.
    assert settings_of(run).get("gpus") == (None if run.shares_one_gpu else len(run.devices))


def test_a_measured_baseline_is_known_by_its_gpu_and_not_by_the_model_that_stood_in():
    then, now = (load_run(DATA / "runs" / "format1_cuda.json.gz") for _ in range(2))
    then.setup.gpu_model = "h100"
    assert unlike_baseline(now, then) == []
    now.setup.gpu_model = "t4"
    assert unlike_baseline(now, then) == ["model h100 then, t4 now"]


@pytest.mark.parametrize(
    "table",
    ["tool.dp-doctor", "tool.dp_doctor", "tool.DPDoctor", "tool.dpdocter", "tool.ddp-doctor", "tool.dp.doctor",
     "tools.dpdoctor", "Tool.dpdoctor", "dpdoctor", '"tool.dpdoctor"'],
)  # fmt: skip
def test_a_table_that_is_nearly_ours_is_an_error(tmp_path, monkeypatch, table):
    (tmp_path / "pyproject.toml").write_text(f"[{table}]\nmax-peak = '1G'\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match=r"Did you mean \[tool.dpdoctor]") as refused:
        find_config()
    assert f"[{table}]" in refused.value.cause


def test_other_tools_tables_are_left_alone(tmp_path, monkeypatch):
    others = ["tool.pydoctor", "tool.doctor", "tool.uv.sources.dpdoctor", "tool.poetry.dependencies.dp-doctor"]
    tables = "".join(f"[{table}]\nx = 1\n" for table in others)
    (tmp_path / "pyproject.toml").write_text(f"{tables}[tool.dpdoctor]\ngpus = 2\n")
    monkeypatch.chdir(tmp_path)
    assert find_config().settings == {"gpus": 2}
