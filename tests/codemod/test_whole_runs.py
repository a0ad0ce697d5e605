"""`fix` on scripts that change after five steps, and on runs that prove nothing."""

import json
import shutil

import pytest

from tests.support import CASES, dpdoctor, write_script

TEMPTING = CASES / "tempting"
LATE = {"late_class_weights": [], "reloaded_model": [], "late_attack": ["--steps", 4]}
BOTH_VERSIONS = """
    import runpy, sys

    for name in sys.argv[1:]:
        for folder in ("old", "new"):
            print("result", "version", folder, name)
            runpy.run_path(f"{folder}/{name}.py")
"""


def fix(folder, *words):
    done = dpdoctor("fix", "--backend", "simulated", "--gpus", 4, "--json", "fix.json", *words, cwd=folder)
    return done, json.loads((folder / "fix.json").read_text())


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    """The outcomes of `fix --write`, and the numbers that each version prints in a whole run with real values."""
    folder = tmp_path_factory.mktemp("whole")
    for version in ("old", "new"):
        shutil.copytree(TEMPTING, folder / version)
    results = {name: fix(folder / "new", "--write", *words, f"{name}.py")[1] for name, words in LATE.items()}
    write_script(folder, BOTH_VERSIONS)
    words = ["--backend", "simulated", "--gpus", 4, "--values", "real", "--steps", "all", "train.py", *LATE]
    done = dpdoctor("profile", "--no-patches", *words, cwd=folder)
    assert done.returncode == 0, done.stderr
    printed = {}
    for _, *words in (line.split() for line in (done.stdout + done.stderr).splitlines() if line.startswith("result ")):
        if words[0] == "version":
            numbers = printed[tuple(words[1:])] = []
        else:
            numbers += map(float, words)
    return results, printed


@pytest.mark.parametrize(("name", "count"), list(zip(LATE, (12, 6, 4), strict=True)))
def test_the_patch_is_proved_and_the_whole_run_is_the_scripts_own(patched, name, count):
    results, printed = patched
    assert [attempt["outcome"] for attempt in results[name]["attempts"]] == ["proved"]
    assert results[name]["written"] == [f"{name}.py"] and len(printed["old", name]) == count
    assert printed["new", name] == pytest.approx(printed["old", name], rel=1e-4)


def test_a_validation_that_grows_only_without_the_patch_is_compared_on_the_same_batches(tmp_path):
    script = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.conv = nn.Conv1d(1, 128, 1)

            def forward(self, x):
                return self.conv(x).tanh().mean(2)

        def other_architecture(name):
            block = nn.Sequential()
            block.add_module(name, nn.ReLU())
            return block

        builders = [other_architecture]
        model = nn.DataParallel(Net()).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        training, testing = (torch.utils.data.DataLoader(torch.randn(n, 1, 2048), 8) for n in (48, 96))
        for epoch in range(2):
            for x in training:
                optimizer.zero_grad()
                model(x.cuda()).mean().backward()
                optimizer.step()
            total = 0
            for x in testing:
                total += model(x.cuda()).mean()
                print(total.item())
    """
    write_script(tmp_path, script)
    first = fix(tmp_path, "train.py")[1]["attempts"][0]
    assert (first["rule"], first["outcome"]) == ("validation-with-gradients", "proved"), first["reason"]


def test_the_code_of_a_refused_patch_is_not_offered_as_a_fix_by_hand(tmp_path):
    shutil.copy(TEMPTING / "shared_line.py", tmp_path)
    done, result = fix(tmp_path, "--steps", 2, "shared_line.py")
    assert [attempt["outcome"] for attempt in result["attempts"]] == ["refused"]
    assert "No safe patch." in done.stdout and "no_grad" not in done.stdout
    (found,) = (found for found in result["after"]["findings"] if found["rule"] == "validation-with-gradients")
    assert (found["fix"], found["patch"]["status"]) == ("", "refused")


@pytest.mark.parametrize("last_line", ["pass", "raise ValueError('no data')"])
def test_nothing_is_claimed_about_a_run_that_failed_or_made_no_step(tmp_path, last_line):
    write_script(tmp_path, f"nn.DataParallel(nn.Linear(4, 4)).cuda()(torch.randn(8, 4))\n{last_line}")
    done, result = fix(tmp_path, "train.py")
    said = " ".join(done.stdout.split())
    assert result["patch"] == "" and "this run cannot show whether anything should be" in said
    assert "nothing to patch" not in said and "No findings" not in said
