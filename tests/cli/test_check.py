import gzip
import json
from xml.etree import ElementTree

import pytest

from dpdoctor.analysis.gate import Limits, judge
from dpdoctor.commands.config import find_config
from dpdoctor.commands.secrets import secrets_in
from dpdoctor.errors import BadInput
from dpdoctor.record.decoding import decode
from dpdoctor.record.run import Finding, Run
from tests.support import CASES, DATA, MIB, dpdoctor, write_script

SAVED = gzip.decompress((DATA / "runs" / "format1_cuda.json.gz").read_bytes())


def run_with(*peaks_mib, in_job=True):
    run = decode(Run, json.loads(SAVED))
    run.findings, run.devices = [], run.devices[: len(peaks_mib)]
    for device, peak in zip(run.devices, peaks_mib, strict=True):
        device.peak_allocated_bytes, device.in_job = peak * MIB, in_job
    return run


def outcome(run, baseline=None, **limits):
    result = judge(run, Limits(**limits), baseline)
    return result.exit_code, [violation.limit for violation in result.violations]


@pytest.mark.parametrize(
    ("peaks", "limits", "failed"),
    [
        ((1500, 1000), {}, []),
        ((1501, 1000), {}, ["max-imbalance"]),
        ((1501, 1000), {"max_imbalance": 2}, []),
        ((70, 7), {}, []),
        ((71, 7), {}, ["max-imbalance"]),
        ((10, 0), {}, ["max-imbalance"]),
        ((1000, 1000, 1000, 0), {}, ["max-imbalance"]),
        ((1000,), {}, []),
        ((1000, 1000), {"max_peak": 1000 * MIB}, []),
        ((1000, 1001), {"max_peak": 1000 * MIB}, ["max-peak"]),
    ],
)
def test_limits(peaks, limits, failed):
    assert outcome(run_with(*peaks), **limits) == (int(bool(failed)), failed)


def test_it_never_passes_by_accident():
    assert outcome(run_with(1000, 0, 0, 0, in_job=False))[0] == 1
    no_step = run_with(1000, 1000)
    no_step.steps = 0
    assert outcome(no_step)[0] == 4
    no_step.script.ending = "timed-out"
    assert outcome(no_step)[0] == 3
    assert outcome(no_step, baseline=run_with(1000, 1000, 1000))[0] == 2


def test_growth_is_held_on_every_gpu():
    baseline = run_with(1200, 1000)
    assert outcome(run_with(1200, 1050), baseline) == (0, [])
    assert outcome(run_with(1200, 1051), baseline) == (1, ["max-growth"])
    baseline.backend = "simulated"
    assert outcome(run_with(1200, 1000), baseline) == (2, ["baseline"])


@pytest.mark.parametrize(
    ("kind", "severity", "basis", "fail_on", "code"),
    [
        ("correctness", "error", "predicted", "error", 1),
        ("correctness", "error", "predicted", "never", 0),
        ("memory", "warning", "predicted", "error", 0),
        ("memory", "warning", "predicted", "warning", 1),
        ("speed", "warning", "estimated", "warning", 0),
        ("speed", "warning", "predicted", "warning", 0),
    ],
)
def test_findings_fail_by_severity_but_never_on_an_estimate(kind, severity, basis, fail_on, code):
    run = run_with(1000, 1000)
    run.findings = [Finding("rule", kind, severity, basis, None, None, "", "")]
    assert outcome(run, fail_on=fail_on)[0] == code


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["pitfalls/bypassed_wrapper.py"], 1, "Idle GPUs: 1, 2, 3"),
        (["pitfalls/plain_tensor.py"], 3, "plain_tensor.py:14"),
    ],
)
def test_the_cases(words, code, said):
    done = dpdoctor("check", "--backend", "simulated", *words, cwd=CASES)
    assert done.returncode == code and said in done.stdout


def test_guessed_shapes_block_a_verdict_and_the_same_input_gives_the_same_figures(tmp_path):
    source = """
        import random
        class Net(nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                return y[y[:, 0] > 0].repeat(1, 8).sin().sum().reshape(1)
        model = nn.DataParallel(Net(1024, 4096)).cuda()
        model(torch.randn(16000 + 2 * random.randrange(500) + 2 * hash("a") % 100, 1024)).sum().backward()
    """
    write_script(tmp_path, source)
    check = ["check", "--backend", "simulated", "--gpus", 2, "--gpu-model", "h200", "--json", "-"]
    strict, lenient = (dpdoctor(*check, *more, "train.py", cwd=tmp_path) for more in ([], ["--allow-guesses"]))
    assert (strict.returncode, lenient.returncode) == (4, 0)
    assert "made-up values decided" in strict.stderr and "train.py:9" in strict.stderr
    assert json.loads(strict.stdout)["devices"] == json.loads(lenient.stdout)["devices"]


def test_a_bare_check_takes_the_projects_targets_and_tells_github_and_junit(tmp_path):
    hostile = "a,b:%\n::error::x <y>.py"
    run = json.loads(SAVED)
    run["findings"][0]["file"] = hostile
    (tmp_path / "sub").mkdir()
    (tmp_path / "run.json").write_text(json.dumps(run))
    settings = (
        '[tool.dpdoctor]\r\nmax-peak = "5 GB"\r\ntargets = ["run.json", {run = "run.json", max-imbalance = 7}]\r\n'
    )
    (tmp_path / "pyproject.toml").write_bytes(settings.encode("utf-8-sig"))
    github = {
        "GITHUB_ACTIONS": "true",
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary"),
        "GITHUB_WORKSPACE": str(tmp_path.parent),
    }
    done = dpdoctor("check", "--junit", "out.xml", cwd=tmp_path / "sub", env=github)

    assert done.returncode == 1 and done.stdout.count("FAILED") == done.stdout.count("PASSED") == 1
    (command,) = [line for line in done.stdout.splitlines() if line.lstrip().startswith("::")]
    assert command.startswith(f"::error file={tmp_path.name}/a%2Cb%3A%25\\n%3A%3Aerror%3A%3Ax <y>.py,line=42,title=")
    assert "6.27, limit 1.5" in command
    assert (tmp_path / "summary").read_text().count("## dpdoctor check") == 2
    failed, passed = ElementTree.parse(tmp_path / "sub" / "out.xml").getroot()
    assert (failed.get("failures"), passed.get("failures"), passed.get("tests")) == ("1", "0", "3")
    assert dpdoctor("check", "--max-imbalance", 7, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("max_imbalance = 2", "Did you mean max-imbalance"),
        ('targets = [{run = "a.py", gpu = 2}]', "Did you mean gpus"),
        ("max-imbalance = nan", "not a number"),
        ("max-peak = 11", "not a size"),
        ("max-growth = 0.05", "like 5%"),
        ("gpus = true", "whole number"),
        ('ignore = "large-linear"', "not a list"),
        ("targets = [3]", "not a target"),
        ("targets = [", "is not TOML"),
    ],
)
def test_a_bad_setting_names_its_cause(tmp_path, monkeypatch, line, said):
    (tmp_path / "pyproject.toml").write_text(f"[tool.dpdoctor]\n{line}\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match=said):
        find_config()


def test_what_looks_like_a_secret():
    secret = ["--hf-token", "one", "--api_key=two", "wandb.password=three", "s3://me:four@host/x", "hf_" + "a" * 30]
    plain = ["--tokenizer", "bert", "--max-tokens", "512", "--pad-token", "x", "--key", "loss", "--use-token", "--x"]
    assert list(secrets_in([*secret, *plain])) == ["one", "two", "three", "me:four", "hf_" + "a" * 30]


def test_secrets_and_the_environment_stay_out_of_every_file(tmp_path):
    write_script(tmp_path, "import sys\ntorch.ones(1).cuda()\nraise ValueError(f'bad {sys.argv}')")
    files = [word for name in ("json", "html", "markdown", "csv", "trace") for word in (f"--{name}", f"out.{name}")]
    words = ["profile", "--backend", "simulated", *files, "train.py", "--token", "hunter2"]
    done = dpdoctor(*words, cwd=tmp_path, env={"CLOUD_KEY": "hunter3"})
    texts = [done.stdout, *(path.read_text() for path in tmp_path.glob("out.*"))]
    assert len(texts) == 6 and not any("hunter" in text for text in texts)
    assert "***" in done.stdout


def test_a_target_in_the_settings_can_be_a_bare_model_with_one_number_a_sample(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/__init__.py").write_text("WIDTH = 16")
    source = "from . import WIDTH\nbuild = lambda: nn.Sequential(nn.Linear(WIDTH, 1), nn.Flatten(0))"
    write_script(tmp_path, source, "models/net.py")
    settings = '[tool.dpdoctor]\nbackend = "simulated"\ntargets = ["--model models/net.py:build --input 8x16"]\n'
    (tmp_path / "pyproject.toml").write_text(settings)
    done = dpdoctor("check", cwd=tmp_path)
    assert done.returncode == 0 and "PASSED --model models/net.py:build" in done.stdout


def test_a_script_that_skips_the_batches_that_do_not_fit_does_not_pass(tmp_path):
    source = """
        model = nn.DataParallel(nn.Linear(8, 8)).cuda()
        for rows in (4, 2**24, 4):
            try:
                model(torch.randn(rows, 8, device="cuda")).sum().backward()
            except torch.OutOfMemoryError:
                pass
    """
    done = dpdoctor("check", "--backend", "simulated", "--gpu-memory", "200MiB", write_script(tmp_path, source))
    assert done.returncode == 1 and "ran out of memory and went on" in done.stdout


def test_a_typed_default_wins_over_the_projects_setting_and_a_misplaced_option_is_named(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.dpdoctor]\nbackend = "cuda"\n')
    (tmp_path / "train.py").write_text("")
    done = dpdoctor("check", "--backend=auto", "--gpus", 63, "train.py", "--max-peak", "1G", cwd=tmp_path)
    assert "simulating 63 GPUs" in done.stderr
    assert "--max-peak goes to the script" in done.stderr
