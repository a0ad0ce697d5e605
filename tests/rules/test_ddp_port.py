"""The port to DDP as the rules and `compare` print it, where `fix --ddp` writes no patch."""

import ast
import gzip
import json

import pytest

from dpdoctor.analysis.usage import usages
from dpdoctor.record.basics import Site
from dpdoctor.record.decoding import decode
from dpdoctor.record.results import Arm, Comparison
from dpdoctor.record.run import Run
from dpdoctor.strategies.ddp.memory import BUCKET_VIEW, ZERO
from dpdoctor.strategies.ddp.port import launch_comment, port_code, port_steps
from tests.rules.fixing import code_in, paste, printed, run_printed_launch, run_source
from tests.support import DATA

# An epoch is one batch, so the sampler's shuffling leaves the global batch the same. No setting is a default.
SOURCE = """
import os
# start
torch.manual_seed(0)
dataset = torch.utils.data.TensorDataset(torch.randn(8, 3), torch.randn(8, 2))
net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
model = nn.DataParallel(net).cuda()
groups = [{"params": net[0].parameters(), "lr": 0.3}, {"params": net[2].parameters()}]
optimizer = torch.optim.AdamW(groups, 0.05, (0.5, 0.7), eps=0.1, weight_decay=0.2)
# shard
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
loader = torch.utils.data.DataLoader(dataset, batch_size=8)
for epoch in range(3):
    # epoch
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets.cuda()).backward()
        optimizer.step()
    scheduler.step()
# collect
torch.save([model.state_dict(), optimizer.state_dict()], "checkpoint.pt")
if os.environ.get("RANK", "0") == "0":
    weights, state = torch.load("checkpoint.pt", "cpu")
    averages = [state["state"][place]["exp_avg"] for place in range(4)]
    print(torch.cat([tensor.flatten() for tensor in (*weights.values(), *averages)]).tolist())
"""
PLACES = ("# start", "model =", "# shard", "loader =", "# epoch", "# collect", "torch.save(")


def sentences(run, tolerant=False):
    """The port as `compare` gives it where both options save memory."""
    return port_steps(Comparison(1, {"ddp": run}, {"ddp": Arm()}, {BUCKET_VIEW: 3, ZERO: 2, "both": 1}), run, tolerant)


@pytest.fixture
def saved():
    return decode(Run, json.loads(gzip.decompress((DATA / "runs" / "format1_cuda.json.gz").read_bytes())))


def test_the_port_saves_the_weights_and_optimizer_state_that_the_original_does(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = run_source(tmp_path, SOURCE, real_values=True)
    (pointer,) = sentences(before)
    assert pointer.startswith("`dpdoctor fix --ddp --zero --write ")
    # As for a notebook.
    monkeypatch.setattr("dpdoctor.strategies.ddp.port.has_patch", lambda run, usage: False)
    expected, fix = printed(capfd), port_code(before, next(usages(before)), bucket_view=True, sharded=True)
    after = run_printed_launch(tmp_path, paste(SOURCE, fix, *PLACES), fix, real_values=True)
    assert (after.script.error, after.steps) == (None, 3)
    assert printed(capfd) == pytest.approx(expected, rel=1e-4, abs=1e-6)

    *steps, launch = sentences(before)
    in_sentences = [ast.dump(ast.parse(step.split(": ", 1)[1])) for step in steps if not step.endswith(".")]
    assert in_sentences == [ast.dump(ast.parse(code)) for code in code_in(fix)]
    assert launch.endswith(fix.split("\n# ")[-1])


@pytest.mark.parametrize("package", ["transformers", "lightning", "pytorch_lightning", "accelerate"])
def test_under_a_framework_it_is_only_the_launch_command(saved, package):
    saved.processes[0].frameworks = [package]
    (step,) = sentences(saved, tolerant=True)
    assert "torchrun --nproc-per-node 4" in step
    assert code_in(port_code(saved, next(usages(saved)), bucket_view=True, sharded=True)) == []


def test_a_package_that_only_defines_the_optimizer_does_not_run_the_loop(tmp_path):
    source = """
        def defined_in(package, code):
            names = {"__name__": package, "torch": torch}
            exec(compile(code, f"/site-packages/{package}.py", "exec"), names)
            return names

        kind = defined_in("transformers", "class Own(torch.optim.SGD):\\n def __init__(s, p): super().__init__(p, 1)")
        optimizer = kind["Own"](nn.Linear(2, 2).cuda().parameters())
        defined_in("accelerate", "def step(optimizer): optimizer.step()")["step"](optimizer)
    """
    assert run_source(tmp_path, source).processes[0].frameworks == ["accelerate"]


@pytest.mark.parametrize(("torch", "name"), [("2.4.1", "broadcast_buffers"), ("2.13.0+cpu", "forward_sync_buffers")])
def test_the_arguments_are_those_of_the_scripts_torch(saved, torch, name):
    saved.processes[0].torch = torch
    text = " ".join(sentences(saved, tolerant=True))
    assert f"find_unused_parameters=True, {name}=False" in text and text.count("_buffers") == 1


@pytest.mark.parametrize(
    ("argv", "target"),
    [
        (["-m", "package.train", "--name", "a b"], "-m package.train --name 'a b'"),
        (["--", "python", "-u", "train.py"], "--no-python python -u train.py"),
        (["--model", "net.py:build"], "train.py"),
    ],
)
def test_the_launch_command_repeats_the_target(saved, argv, target):
    saved.script.argv = argv
    assert launch_comment(saved, 2) == f"# torchrun --nproc-per-node 2 {target}"


def test_a_line_break_in_a_name_stays_inside_the_comment(saved):
    usage, hostile = next(usages(saved)), "a\nraise SystemExit\rb.py"
    plain = ast.dump(ast.parse(port_code(saved, usage)))
    saved.script.argv, usage.wrapper.site = [hostile], Site(hostile, 1)
    assert ast.dump(ast.parse(port_code(saved, usage))) == plain
