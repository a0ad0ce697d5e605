import inspect
import json
import subprocess
import sys

import pytest
import torch
import typer

import dpdoctor
from dpdoctor.api.options import CheckKeywords, request_for
from dpdoctor.cli.app import app
from dpdoctor.commands.settings import Options
from tests.fake_cuda import FakeCuda
from tests.notebook.cells import write_notebook
from tests.reports import saved_runs
from tests.support import CASES, DATA, SPLITGPU, environment, write_script


def test_profile_gives_frames_and_a_file_that_loads_again(tmp_path):
    result = dpdoctor.profile(CASES / "language_model.py", ["--batch", 16], backend="simulated", gpus=2, steps=2)
    assert (result.backend, result.steps, result.error) == ("simulated", 2, None)
    assert result.memory.groupby("gpu")["bytes"].sum().tolist() == result.peaks
    assert result.phases.set_index("name").loc["gather", "bytes"] == 8 * 256 * 32000 * 4
    assert "loss-on-output-device" in result.findings["rule"].tolist()
    assert repr(result).startswith("PREDICTED") and "loss-on-output-device" in result._repr_html_()
    result.save(tmp_path / "run.json")
    assert dpdoctor.load(tmp_path / "run.json").memory.equals(result.memory)


@pytest.mark.parametrize("options", [{"args": "--batch 4"}, {"gpus": 0}, {"gpu_memory": "much"}, {"backend": "tpu"}])
def test_bad_input_raises_our_error(options):
    with pytest.raises(dpdoctor.DpdoctorError):
        dpdoctor.profile(CASES / "tiny_model.py", **options)


def test_the_keywords_are_the_options_of_the_command_line():
    def options_of(command):
        names = (option.opts[0] for option in typer.main.get_command(app).commands[command].params)
        return {name.removeprefix("--").replace("-", "_") for name in names}

    # `save` writes the files, and `--model` with its options is a target.
    elsewhere = {"json", "html", "markdown", "csv", "trace", "junit", "model", "input", "loss", "optimizer"}
    assert options_of("check") - elsewhere == set(CheckKeywords.__annotations__)
    own = {"dp", "ddp", "single", *inspect.signature(dpdoctor.compare).parameters}
    assert options_of("compare") - elsewhere - own == options_of("fit") - elsewhere
    with pytest.raises(TypeError, match="max_peak"):
        dpdoctor.profile("train.py", max_peak="1GiB")


def test_a_list_is_a_command_a_script_a_module_or_a_model(tmp_path):
    def target(*words):
        return request_for(list(words), [8]).target(Options())

    script = write_script(tmp_path, "")
    assert target("sh", "-c", "true").command[1:] == ["-c", "true", "8"]
    assert target(script, "--batch").command == [sys.executable, str(script), "--batch", "8"]
    assert target("-m", "json").command == [sys.executable, "-m", "json", "8"]
    assert request_for(["--model", "net.py:build", "--input", "2x3"], ()).inputs == ["2x3"]
    result = dpdoctor.profile([sys.executable, "-c", "raise KeyError('mine')"], backend="simulated")
    assert result.error == "KeyError: 'mine'"


def test_check_is_true_if_it_passed_and_lists_what_did_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = DATA / "runs" / "format1_cuda.json.gz"
    assert dpdoctor.check(saved, max_imbalance=7, baseline=saved)
    failed = dpdoctor.check([saved], max_imbalance=7, max_peak="4GiB")
    assert not failed and not failed.passed and failed.violations["limit"].tolist() == ["max-peak"]
    assert repr(failed).startswith("FAILED") and failed._repr_html_().startswith("<pre>FAILED")
    with pytest.raises(dpdoctor.DpdoctorError, match="nothing to check"):
        dpdoctor.check([])


def test_fit_and_compare_take_a_notebook_and_save_what_their_commands_save(tmp_path):
    training = """
        import torch
        # A batch of 4 overfills the GPUs, so `fit` ends after two runs.
        ballast = [torch.empty(BATCH, 2**32, dtype=torch.uint8, device="cuda")]
        model = torch.nn.DataParallel(torch.nn.Linear(4, 2).cuda())
        for samples in torch.utils.data.DataLoader(torch.ones(2 * BATCH, 4), BATCH):
            model(samples).sum().backward()
    """
    notebook, kaggle = write_notebook(tmp_path, "BATCH = 64", training), {"gpus": 2, "gpu_model": "t4"}
    found = dpdoctor.fit(notebook, ["BATCH={batch}"], **kaggle)
    assert found.batch == 2 and found.peaks[0] > 2**33 and found.memory["cell"].max() == 2
    compared = dpdoctor.compare([notebook, "BATCH=2"], strategies=["dp", "single"], backend="simulated", **kaggle)
    assert [sum(map(bool, run.peaks)) for run in compared.runs.values()] == [1, 2]
    assert compared.problem is None and compared.verdict.split()[0] in repr(compared)
    for result, key in ((found, "batch"), (compared, "runs")):
        result.save(tmp_path / "saved.json")
        assert json.loads((tmp_path / "saved.json").read_text())[key] and "<iframe" in result._repr_html_()
    with pytest.raises(dpdoctor.DpdoctorError, match="not a list of strategies"):
        dpdoctor.compare(notebook, strategies="dp")


def test_the_api_imports_no_torch():
    code = "import sys; from dpdoctor import check, compare, fit, profile; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], env=environment(), check=True)


def torch_as_it_stands():
    owners = [
        module for name, module in sys.modules.items() if name.partition(".")[0] == "torch" or name in ("os", "sys")
    ]
    owners += [torch.Tensor, torch.nn.Module, torch.nn.DataParallel, torch.optim.Optimizer, torch.optim.SGD]
    owners += [torch.utils.data.DataLoader, torch.nn.parallel.DistributedDataParallel]
    functions = {
        (id(o), name): value
        for o in owners
        for name, value in list(vars(o).items())
        if type(value).__name__ in ("function", "builtin_function_or_method")
    }
    hooks = vars(torch.nn.modules.module)
    return functions, {name: dict(table) for name, table in hooks.items() if name.startswith("_global_") and table}


def test_watch_counts_steps_of_objects_made_earlier_and_undoes_every_hook(monkeypatch):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    FakeCuda(monkeypatch)
    doubles = {"is_available": lambda: True, "init": lambda: None, "reset_peak_memory_stats": lambda device: None}
    for name, double in {**doubles, "_lazy_call": lambda call: call()}.items():
        monkeypatch.setattr(torch.cuda, name, double)
    functions, hooks = torch_as_it_stands()
    with pytest.raises(KeyError), dpdoctor.watch() as run:
        for _ in range(3):
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
        with pytest.raises(dpdoctor.DpdoctorError, match="not ready"):
            run.steps  # noqa: B018
        raise KeyError("mine")
    assert (run.steps, run.error) == (3, "KeyError: 'mine'")
    assert "optimizer" in run.phases["name"].tolist()
    after, hooks_after = torch_as_it_stands()
    assert {key: after.get(key) for key in functions} == functions and hooks_after == hooks
    assert not [
        f
        for f in after.values()
        if "dpdoctor" in getattr(getattr(f, "__code__", None), "co_filename", "").split("/")[-3:]
    ]


@pytest.mark.gpu
def test_watch_measures_a_cells_steps_on_real_gpus(tmp_path):
    source = """
        import dpdoctor
        model = nn.DataParallel(nn.Linear(256, 32000)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        def train():
            for step in range(5):
                optimizer.zero_grad()
                scores = model(torch.randn(4096, 256))
                loss = F.cross_entropy(scores, torch.randint(32000, (4096,)).cuda())
                loss.backward()
                optimizer.step()
        train()
        for _ in range(2):
            with dpdoctor.watch() as run:
                train()
            assert run.steps == 5 and run.peaks == [torch.cuda.max_memory_allocated(gpu) for gpu in range(2)]
            assert {"scatter", "replicate", "apply", "gather", "reduce", "optimizer"} <= set(run.phases["name"])
            assert {"parameter", "optimizer-state", "gathered-output"} <= set(run.memory["category"])
            assert "unattributed" not in set(run.memory["category"])
            assert "loss-on-output-device" in set(run.findings["rule"])
        train()
        print(run)
    """
    done = subprocess.run(
        [SPLITGPU, "2", sys.executable, write_script(tmp_path, source)],
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "MEASURED" in done.stdout and "tracker failed" not in done.stdout, done.stderr


def test_times_from_one_shared_card_do_not_pass_for_those_of_several():
    run = saved_runs.measured()
    assert run.shares_one_gpu
    assert set(dpdoctor.Result(run).phases["basis"]) == {"shared-card"}
