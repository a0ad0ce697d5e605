"""`dpdoctor fix` from end to end. tests/codemod/ tries each kind of patch on many more scripts."""

import json
import shutil
import subprocess
import textwrap

import pytest

from dpdoctor.commands.profile import Runner
from dpdoctor.commands.settings import Options
from dpdoctor.launch.target import parse_target
from dpdoctor.record.proof import Experiment
from tests.support import CASES, MIB, SPLITGPU, command_line, dpdoctor, write_script

# Two faults in two files. The checkpoint matters only once the loss has moved.
TRAIN = """
    from parts import build, load

    model = nn.DataParallel(build()).cuda()
    saved = load(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    criterion = nn.CrossEntropyLoss(ignore_index=0)
    for step in range(2):
        tokens = torch.randint(9, (16, 64))
        optimizer.zero_grad()
        logits = model(tokens)
        loss = criterion(logits.flatten(0, 1), tokens.cuda().flatten())
        loss.backward()
        optimizer.step()
    torch.save(model.state_dict(), "last.pt")
"""
PARTS = """\
# coding: latin-1
import io

import torch
from torch import nn


def build():
    net = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(0.5), nn.Linear(8, 12000))
    net.register_buffer("table", torch.zeros(4_500_000))
    return net


def load(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    state = torch.load(file)  # déjà vu
    model.load_state_dict(state)
    return state
"""


def fix(folder, *words, backend="simulated"):
    before = [SPLITGPU, 4] if backend == "cuda" else []
    simulated = ["--gpus", 4, "--gpu-model", "t4"] if backend == "simulated" else []
    done = dpdoctor(
        "fix", "--backend", backend, *simulated, "--json", folder.parent / f"{folder.name}.json", *words,
        cwd=folder, before=before, errors="surrogateescape", env={"CUBLAS_WORKSPACE_CONFIG": ":4096:2"},
    )  # fmt: skip
    result = folder.parent / f"{folder.name}.json"
    return done, json.loads(result.read_text()) if result.exists() else None


def peak(run):
    return max(device["peak_allocated_bytes"] for device in run["devices"])


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def fixed(tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("project")
    write_script(folder, TRAIN)
    (folder / "parts.py").write_bytes(PARTS.replace("\n", "\r\n").encode("latin-1"))
    original = files_in(folder)
    done, result = fix(folder, "--write", "train.py", backend=backend)
    assert done.returncode == 0, done.stderr
    return folder, original, done, result


def test_one_fix_uncovers_the_next_and_both_are_proved(fixed):
    folder, original, done, result = fixed
    assert [(a["rule"], a["outcome"]) for a in result["attempts"]] == [
        ("loss-on-output-device", "proved"),
        ("checkpoint-kept-on-gpu", "proved"),
    ]
    assert "with unequal chunks. Dropout was on, with the same masks in both." in result["attempts"][0]["proof"]
    assert peak(result["after"]) < peak(result["before"]) / 3
    assert not [found for found in result["after"]["findings"] if found["kind"] == "memory"]
    assert result["written"] == ["parts.py", "train.py"] and files_in(folder).keys() == original.keys()
    assert files_in(folder)["parts.py"] == original["parts.py"].replace(
        b"load(file)", b'load(file, map_location="cpu")'
    )
    assert "With 2 patches the highest peak goes from" in done.stdout


def test_the_diff_makes_what_was_written(fixed, tmp_path):
    folder, original, _, result = fixed
    for name, content in original.items():
        (tmp_path / name).write_bytes(content)
    subprocess.run(["git", "apply"], input=result["patch"].encode("utf-8", "surrogateescape"), cwd=tmp_path, check=True)
    assert files_in(tmp_path) == files_in(folder)


def test_a_second_run_changes_nothing(fixed, backend, tmp_path):
    folder = shutil.copytree(fixed[0], tmp_path / "again")
    done, result = fix(folder, "--write", "train.py", backend=backend)
    assert (done.returncode, result["patch"], files_in(folder)) == (0, "", files_in(fixed[0]))
    assert peak(result["before"]) == peak(fixed[3]["after"])


def test_report_shows_a_saved_result_again(fixed):
    shown = dpdoctor("report", fixed[0].parent / f"{fixed[0].name}.json", errors="surrogateescape")
    assert (shown.returncode, shown.stdout) == (0, fixed[2].stdout)


def test_without_write_the_output_is_a_patch_and_no_file_changes(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    script = write_script(folder, """
        net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
        net.register_forward_hook(lambda module, args, out: out.square().mean())
        model = nn.DataParallel(net).cuda()
        x = torch.randn(11, 4)
        model(x).backward()
        print(model(x).item())
    """)  # fmt: skip
    original = script.read_text()
    done, result = fix(folder, "train.py")
    assert (done.returncode, script.read_text()) == (0, original)
    (attempt,) = result["attempts"]
    assert attempt["proof"].endswith("Dropout was off in both. BatchNorm used its running statistics in both.")
    subprocess.run(["git", "apply"], input=done.stdout.encode(), cwd=folder, check=True)
    assert "mean_over_gpus(model(x), x).backward()\nprint(mean_over_gpus(model(x), x).item())" in script.read_text()


def big_loss(folder, loss):
    folder.mkdir()
    return write_script(folder, f"""
        model = nn.DataParallel(nn.Linear(4, 8000)).cuda()
        logits = model(torch.randn(512, 4))
        {loss}.backward()
    """)  # fmt: skip


def test_a_term_that_compares_samples_is_caught_however_small_its_weight(tmp_path):
    script = big_loss(tmp_path / "project", "(logits.square().mean() + 1e-9 * logits.log_softmax(0).mean())")
    original = script.read_text()
    done, result = fix(script.parent, "--write", "--unsafe", "train.py")
    assert (done.returncode, result["patch"], script.read_text()) == (0, "", original)
    said = " ".join(done.stdout.split())
    assert "No safe patch. A patch was tried, and computes something else." in said
    assert [found["fix"] for found in result["after"]["findings"] if found["rule"] == "loss-on-output-device"] == [""]


@pytest.mark.parametrize("unsafe", [False, True])
def test_a_patch_that_cannot_be_checked_needs_unsafe(tmp_path, unsafe):
    script = big_loss(tmp_path / "project", "(0 * logits).square().mean()")
    done, result = fix(script.parent, "--write", *["--unsafe"] * unsafe, "train.py")
    assert result["attempts"][0]["outcome"] == "unverified" and "all zero" in done.stdout
    assert ("ModelWithLoss" in script.read_text()) == bool(result["patch"]) == unsafe


def test_a_file_edited_during_the_run_is_not_written(tmp_path):
    script = big_loss(tmp_path / "project", "logits.square().mean()")
    edited = script.read_text() + "# edited\n"
    command = command_line("fix", "--backend", "simulated", "--gpus", 4, "--write", "--json", "-", "train.py")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=script.parent, text=True, **pipes) as running:
        assert any("running both versions" in line for line in running.stderr)
        script.write_text(edited)
        printed, errors = running.communicate()
    assert (running.returncode, script.read_text()) == (2, edited)
    assert "train.py has changed since it was run" in errors and json.loads(printed)["written"] == []


@pytest.mark.parametrize("words", [["--allow-writes", "train.py"], ["--model", "train.py:build", "--input", "4x4"]])
def test_what_fix_cannot_do_is_refused_before_any_run(tmp_path, words):
    write_script(tmp_path, "")
    done = dpdoctor("fix", *words, cwd=tmp_path)
    assert done.returncode == 2 and words[0] in done.stderr


@pytest.mark.parametrize("words", [["train.py", "a b"], ["-m", "train"], ["--", "sh", "-c", "$PYTHON link.py"]])
def test_patched_text_sees_what_the_file_itself_would(tmp_path, monkeypatch, capfd, words):
    text = textwrap.dedent("""
        import inspect, multiprocessing, sys, traceback
        import helper

        def child():
            print(helper.WORD, "WORD", flush=True)

        if __name__ == "__main__":
            print(sys.argv, sys.path[0], __file__, __package__, __spec__ and __spec__.name, inspect.getsource(child))
            sys.stdout.flush()
            worker = multiprocessing.get_context("spawn").Process(target=child)
            worker.start()
            worker.join()
    """)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHON", parse_target(["-m", "json"]).command[0])
    (tmp_path / "link.py").symlink_to("train.py")
    old = {str(tmp_path / "train.py"): text, str(tmp_path / "helper.py"): "WORD = 1"}
    new = {path: source.replace('"WORD"', '"new"').replace("= 1", "= 2") for path, source in old.items()}
    printed = []
    for on_disk, experiment in ((new, None), (old, Experiment(new))):
        for path, source in on_disk.items():
            (tmp_path / path).write_text(source + "\n" * len(printed))
        target = parse_target(words)
        runner = Runner.prepare(target, Options("simulated"), lambda text: None)
        assert runner.observe(runner.job(target, "inherit", experiment=experiment)).script.ending == "finished"
        printed.append(capfd.readouterr().out)
    assert printed[0] == printed[1] and printed[0].endswith("2 new\n")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("words", "most_mib"),
    [
        ("language_model.py", 1100),
        ("language_model.py --loss inside-with-logits", 1100),
        ("video_inputs.py", 155),
        ("resnet.py --batch 16 --resume gpu", 690),
        ("--steps all pitfalls/validation_graph.py", 200),
    ],
)
def test_the_cases_are_fixed_on_real_gpus(tmp_path, words, most_mib):
    folder = shutil.copytree(CASES, tmp_path / "cases")
    done = dpdoctor(
        "fix", "--backend", "cuda", "--write", "--json", "-", *words.split(), cwd=folder, before=[SPLITGPU, 4]
    )
    result = json.loads(done.stdout)
    assert [attempt["outcome"] for attempt in result["attempts"]] == ["proved"]
    assert peak(result["after"]) <= most_mib * MIB
