"""The port to FSDP2 trains to the script's weights, and reads and writes its checkpoints."""

import json
import os
import textwrap

import pytest

from dpdoctor.codemod.project import Project, texts_of
from dpdoctor.codemod.syntax.source import NoPatch
from dpdoctor.commands.porting import ported_job, study_of
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.settings import Options
from dpdoctor.launch.target import parse_target
from dpdoctor.strategies.fsdp.porting import fsdp_port_of
from dpdoctor.strategies.fsdp.record import units_of
from tests.support import write_script

SOURCE = """
import copy, json, os

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(5, 5), nn.LayerNorm(5)

    def forward(self, x):
        return x + self.norm(self.linear(x))

def plain(value):
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    return [type(value).__name__, value.flatten().tolist()] if torch.is_tensor(value) else None

torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(14, 3), torch.randint(3, (14,)))
net = nn.Sequential(nn.Linear(3, 5), Block(), Block(), Block(), nn.Flatten(), nn.LayerNorm(5)).cuda()
model = nn.DataParallel(net)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(2):
    for x, y in torch.utils.data.DataLoader(data, 5):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.cuda()), y.cuda())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
pass
with open("result.json", "w") as file:
    json.dump(plain(state), file)
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        script = write_script(folder, SOURCE)
        target = parse_target([script.name])
        options = Options("simulated", 2, steps="all", real_values=True, allow_writes=True)
        runner = Runner.prepare(target, options, lambda text: None)
        study = study_of(runner, target, Project())
        yield runner, target, study, script, json.loads((folder / "result.json").read_text())


def leaves(value, path=""):
    if isinstance(value, dict):
        return {name: leaf for key, item in value.items() for name, leaf in leaves(item, f"{path}/{key}").items()}
    return {path: value} if value else {}


def test_it_trains_to_the_same_checkpoint_through_a_save_and_a_load(world):
    runner, target, study, script, expected = world
    port = fsdp_port_of(study, {})
    assert b"nn.LayerNorm(5))\n" in port.changes[os.path.realpath(script)], "the model is left on the host"
    os.remove("result.json")
    run = runner.observe(ported_job(runner, target, port, texts_of(port.changes)))
    assert run.script.ending == "finished", run.script.error
    assert {len(units_of(trace)) for trace in run.processes if trace.rank is not None} == {4}
    found, expected = leaves(json.loads((script.parent / "result.json").read_text())), leaves(expected)
    assert list(found) == list(expected) and "/model/module.1.linear.weight" in found
    for name, (kind, numbers) in found.items():
        assert (kind, numbers) == ("Tensor", pytest.approx(expected[name][1], rel=1e-3, abs=1e-5)), name


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("best = copy.deepcopy(model)", "passes the model to deepcopy"),
        ("torch.save(model.module, 'whole.pt')", "passes the model to save"),
        ("model.module.generate(x)", "calls the model's generate"),
        ("print(net[0].weight)", "reads a layer's weights"),
        ("for weight in model.parameters():\n    weight.data.clamp_(-1, 1)", "uses the parameters themselves"),
        ("norm = nn.utils.clip_grad_norm_(model.parameters(), 1)", "uses the parameters themselves"),
        ("first = model.state_dict()['module.0.bias']", "reads the entries of a state dict"),
        ("best = copy.deepcopy(model.state_dict())", None),
        ("print(sum(weight.numel() for weight in model.parameters()))", None),
        ("predicted = model(x).argmax(1).cpu()", None),
    ],
)
def test_a_line_that_needs_whole_weights_is_refused_even_if_it_never_ran(world, line, reason):
    _, _, study, script, _ = world
    text = script.read_text().replace("\npass\n", f"\nif epoch > 9:\n{textwrap.indent(line, '    ')}\n")
    patched = {os.path.realpath(script): text.encode()}
    if reason is None:
        assert line.encode() in fsdp_port_of(study, patched).changes[os.path.realpath(script)]
    else:
        with pytest.raises(NoPatch, match=rf"train\.py:\d+ {reason}"):
            fsdp_port_of(study, patched)
