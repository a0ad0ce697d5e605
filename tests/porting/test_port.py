"""`fix --ddp`: what it writes, that the written script trains as the original does, and what it refuses."""

import dataclasses
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from dpdoctor.codemod.project import Project
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.commands.compare.runs import Choices, compare
from dpdoctor.commands.fix import fix
from dpdoctor.commands.porting import PortProver, study_of
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.settings import Options
from dpdoctor.commands.targets import Request
from dpdoctor.launch.target import parse_target
from dpdoctor.strategies.ddp.porting.helpers import helper_module
from dpdoctor.strategies.ddp.porting.port import port_of
from dpdoctor.strategies.ddp.porting.wrappers import ZERO

SCRIPTS = Path(__file__).parent / "scripts"
OPTIONS = Options(backend="simulated", gpus=2)


def quiet(text):
    pass


def studied(name):
    target = parse_target([str(SCRIPTS / name)])
    runner = Runner.prepare(target, OPTIONS, quiet)
    return runner, target, study_of(runner, target, Project())


def text_of(port, name):
    return port.changes[os.path.realpath(SCRIPTS / name)].decode()


@pytest.fixture(scope="module")
def phases():
    return studied("phases.py")[2]


def port_with(study, *replacements):
    """The port of the script with these changes, made after its run."""
    path = os.path.realpath(SCRIPTS / "phases.py")
    text = Path(path).read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    return port_of(study, patched={path: text.encode()})


def test_a_classifier_is_ported_proved_and_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SCRIPTS / "classifier.py", "train.py")
    repair = fix(Request(["train.py"]), OPTIONS, quiet, write=True, unsafe=False, ddp=True, zero=True)
    (attempt,) = repair.attempts
    assert (attempt.outcome, attempt.reason) == ("proved", None)
    assert "gradients and validation outputs" in attempt.proof
    assert repair.written == ["ddp_utils.py", "train.py"] == sorted(os.listdir())
    assert repair.command == ["torchrun", "--standalone", "--nproc-per-node", "2", "train.py"]
    assert sorted(trace.rank for trace in repair.after.processes if trace.rank is not None) == [0, 1]

    text = Path("train.py").read_text()
    assert 'os.environ["CUDA_VISIBLE_DEVICES"] = args.gpu\nddp_utils.init()\n' in text
    assert "ddp_utils.average(loss, ddp_utils.counted(criterion, y))" in text
    assert "ddp_utils.shard(train_loader)" in text and "shard(val_loader)" not in text
    # The optimizer's state is collected under the first test, and the second ends the training.
    assert "if ddp_utils.agree(val_loss < best):" in text and "if ddp_utils.agree(bad > 2):" in text
    assert "if step > 1000:" in text and "cuda:0" not in text and "nn.DataParallel" not in text

    subprocess.run(["git", "apply", "--reverse"], input=repair.patch, text=True, check=True)
    assert os.listdir() == ["train.py"] and Path("train.py").read_text() == (SCRIPTS / "classifier.py").read_text()


def test_a_contrastive_loss_is_gathered_and_the_proof_refuses_it_without():
    runner, target, study = studied("contrastive.py")
    port, prover = port_of(study), PortProver(runner, target, study)
    text = text_of(port, "contrastive.py")
    assert "ddp_utils.gather(a) @ ddp_utils.gather(b.T)" in text.replace("(b).T", "(b.T)")
    assert "ddp_utils.average_gradients(head)" in text
    assert prover.prove(port).outcome == "agrees"

    plain = {os.path.realpath(SCRIPTS / "contrastive.py"): text.replace("ddp_utils.gather", "").encode()}
    verdict = prover.prove(dataclasses.replace(port, changes=port.changes | plain))
    assert verdict.outcome == "differs" and "gradient" in verdict.text


def test_compare_warns_of_a_contrastive_loss_and_counts_two_crops_as_one_sample():
    options = dataclasses.replace(OPTIONS, steps=3)
    comparison = compare(Request([str(SCRIPTS / "contrastive.py")]), options, Choices(["dp", "ddp"]), quiet)
    assert comparison.verdict.startswith("A plain port to DDP would train something else")
    assert [arm.samples_per_step for arm in comparison.arms.values()] == [8, 8]
    assert "dpdoctor fix --ddp" in comparison.port[0]


def test_a_loop_for_both_phases_is_shared_out_only_while_it_trains(phases):
    text = text_of(port_of(phases), "phases.py")
    assert 'ddp_utils.shard(loaders[phase]) if phase == "train" else loaders[phase]' in text
    assert 'if phase == "train":\n                correct = ddp_utils.sum_over_ranks(correct)' in text
    by_mode = port_with(phases, ('    if phase == "train":', '    if phase.startswith("train"):'))
    assert "ddp_utils.shard(loaders[phase]) if model.training else loaders[phase]" in text_of(by_mode, "phases.py")
    assert "find_unused_parameters=True" in text and "ddp_utils.to_save(model)" in text
    assert '.to("cuda")' in text and ".cuda()" in text and "LazyDDP" not in text


@pytest.mark.parametrize(
    ("line", "ported"),
    [
        ("model.half()", "ddp_utils.LazyDDP(Net()"),
        ("model.module.head = nn.Linear(8, 5)", "ddp_utils.LazyDDP(Net()"),
        ('device = torch.device(f"cuda:{len(sets)}")', 'device = torch.device("cuda")'),
        ('device = "cuda:%d" % 0', 'device = "cuda"'),
        ("device = torch.device(sets)", "ddp_utils.own_device(torch.device(sets))"),
        ("assert type(model) is nn.DataParallel", "assert type(model) in ddp_utils.WRAPPERS"),
        ('log = open("log", "a")', 'log = open(ddp_utils.main_path("log"), "a")'),
        ('log = open("log")', 'log = open("log")'),
        ('sets.savefig("a"); print()', 'ddp_utils.on_main(sets.savefig)("a"); print()'),
        (
            'sets.savefig("a")\n        sets.savefig("b")',
            'is_main():\n            sets.savefig("a")\n            sets.s',
        ),
        ("sets = sets(download=True)", "with ddp_utils.main_first():\n            sets = sets(download=True)"),
    ],
)
def test_lines_that_did_not_run_are_ported_too(phases, line, ported):
    port = port_with(
        phases, ("    train_model(model, l", f"    if len(sets) > 9:\n        {line}\n    train_model(model, l")
    )
    assert ported in text_of(port, "phases.py")


@pytest.mark.parametrize(
    ("test", "is_agreed"),
    [("epoch > 5", False), ('phase == "val" and epoch % 2', False), ("best > 0.9", True), ("running < 1", True)],
)
def test_only_an_exit_that_may_differ_between_ranks_is_agreed_on(phases, test, is_agreed):
    port = port_with(
        phases,
        ("            print(phase,", f"            if {test}:\n                return\n            print(phase,"),
    )
    assert (f"if ddp_utils.agree({test}):" in text_of(port, "phases.py")) == is_agreed


def test_a_set_that_is_put_in_order_fixes_the_hash_seed(phases):
    assert port_of(phases).command[0] == "torchrun"
    port = port_with(phases, ("    best = 0", "    best, names = 0, list(set(sizes))"))
    assert port.command[:3] == ["env", "PYTHONHASHSEED=0", "torchrun"]


def test_going_on_after_an_error_in_a_step_is_a_doubt(phases):
    step, indent = "optimizer.step()", " " * 24
    port = port_with(phases, (step, f"try:\n{indent}    {step}\n{indent}except RuntimeError:\n{indent}    continue"))
    assert port_of(phases).doubts == [] and "goes on after an error" in port.doubts[0]


@pytest.mark.parametrize(
    ("package", "line", "ported"),
    [
        ("accelerate", "accelerate.Accelerator()", "DataLoaderConfiguration(split_batches=True))"),
        ("lightning", "lightning.Trainer(devices=1)", "lightning.Trainer(devices=2)"),
        ("lightning", 'lightning.Trainer(strategy="dp")', 'lightning.Trainer(strategy="ddp")'),
    ],
)
def test_under_a_framework_the_port_is_one_argument(phases, monkeypatch, package, line, ported):
    monkeypatch.setattr(phases.run.processes[0], "frameworks", [package])
    monkeypatch.setattr(phases.facts, "wrappers", [])
    port = port_with(phases, ("import torch\n", f"import {package}\nimport torch\n"), ("best = 0", f"best = {line}"))
    assert len(port.changes) == 1 and ported in text_of(port, "phases.py")
    # Only Lightning multiplies the batch.
    assert bool(port.doubts) == (package == "lightning")


def test_it_refuses_what_it_cannot_port(phases):
    def refusal(wrapping=ZERO, **facts):
        with pytest.raises(NoPatch) as raised:
            port_of(dataclasses.replace(phases, facts=dataclasses.replace(phases.facts, **facts)), wrapping)
        return str(raised.value)

    streams = [dataclasses.replace(use, has_batches=False) for use in phases.facts.loaders]
    pairs = [dataclasses.replace(found, compares_samples=True) for found in phases.facts.backward_passes]
    assert "No DataLoader feeds" in refusal(loaders=[])
    assert "has a stream" in refusal(loaders=streams)
    assert "trains no DataParallel" in refusal(wrappers=[])
    assert "ZeRO needs the parameters on the GPU" in refusal(optimizer_on_host=True)
    assert "needs the whole batch" in refusal(backward_passes=pairs)


def test_the_helpers_module_has_only_what_is_used():
    names = {}
    exec(helper_module({"main_path"}), names)
    assert sorted(name for name in names if not name.startswith("__")) == ["is_main", "main_path", "os"]
    assert names["main_path"]("log.txt") == "log.txt"
