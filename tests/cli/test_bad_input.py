import pytest

from tests.support import dpdoctor

STARTED = "print('the script started')\n"
MODEL = ["--model", "train.py:build"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "nothing to run"),
        (["missing.py"], "There is no script missing.py"),
        (["sh", "-c", "true"], "put -- before it"),
        (["-m", "no_such_module"], "There is no module"),
        (["--", "no-such-command"], "There is no command"),
        (["--gpu-model", "h2000", "train.py"], "Did you mean h200?"),
        (["--gpu-model", "3060", "train.py"], "Did you mean 3090?"),
        (["--gpu-memory", "lots", "train.py"], "such as 11GiB"),
        (["--gpus", "3", "--gpu-memory", "1G,2G", "train.py"], "2 sizes for 3 GPUs"),
        (["--gpus", "0", "train.py"], "1 to 64"),
        (["--steps", "-2", "train.py"], "1 or more"),
        (["--link", "usb", "train.py"], "nvlink"),
        (["--json", "nowhere/run.json", "train.py"], "there is no folder"),
        (["--json", ".", "train.py"], "it is a folder"),
        (["--json", "/proc/run.json", "train.py"], "Cannot write"),
        (["--json", "train.py"], "would overwrite a script"),
        (["--ignore", "large-liner", "train.py"], "Did you mean large-linear?"),
        (["typo.py"], "typo.py:2: Unknown rule 'input-on-gpu'. Did you mean input-on-gpu0?"),
        (["run.json"], "is not a script"),
        (["--frobnicate", "train.py"], "No such option"),
        (MODEL, "needs --input"),
        ([*MODEL, "--input", "3by4"], "is not a shape"),
        ([*MODEL, "--input", "3x4:quad"], "Unknown dtype"),
        ([*MODEL, "--input", "3x4", "--loss", "hinge"], "cross-entropy"),
        (["--model", "train.py", "--input", "3x4"], "net.py:build"),
        (["--input", "3x4", "train.py"], "go with --model"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_is_refused_before_the_script_starts(tmp_path, words, said):
    (tmp_path / "train.py").write_text(STARTED)
    (tmp_path / "typo.py").write_text(STARTED + "x = 1  # dpdoctor: ignore[input-on-gpu]\n")
    (tmp_path / "run.json").write_text("{}")
    done = dpdoctor("profile", *words, cwd=tmp_path)
    assert done.returncode == 2
    assert said in " ".join(done.stderr.split())
    assert "Traceback" not in done.stderr and not done.stdout
    assert (tmp_path / "train.py").read_text() == STARTED


def test_our_option_after_the_script_gets_a_hint(tmp_path):
    (tmp_path / "train.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()\n")
    done = dpdoctor("profile", "--backend", "simulated", "train.py", "--gpus=2", cwd=tmp_path)
    assert done.returncode == 3 and "unrecognized arguments" in done.stderr
    assert "put it before train.py" in " ".join(done.stdout.split())


def test_a_torch_that_lacks_what_the_simulator_needs_is_named_and_not_blamed_on_the_script(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("__version__ = '2.1.0'\n")
    (tmp_path / "train.py").write_text("import torch\n" + STARTED)
    done = dpdoctor("profile", "--backend", "simulated", "--", "env", "python3", "train.py", cwd=tmp_path)
    assert done.returncode == 4
    assert "torch 2.1.0" in done.stdout and "2.10" in done.stdout
    assert "started" not in done.stdout and "Traceback" not in done.stderr


def test_a_script_with_no_command_gets_the_command_to_type(tmp_path):
    done = dpdoctor("train.py", "--name", "a b", cwd=tmp_path)
    assert done.returncode == 2 and "dpdoctor profile train.py --name 'a b'" in done.stderr
