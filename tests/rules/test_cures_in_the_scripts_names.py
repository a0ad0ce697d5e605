"""The code that cures print, for ways of writing a script that are easy to get wrong."""

import pytest

from dpdoctor.analysis.advice.loss_code import loss_inside_code
from dpdoctor.analysis.advice.names import submodule
from dpdoctor.analysis.advice.speed_code import one_gpu_code, wrap_rest_code
from dpdoctor.analysis.usage import usages
from dpdoctor.strategies.ddp.memory import Port
from dpdoctor.strategies.ddp.port import ddp_code, lean_ddp_code
from tests.rules.curing import printed, run_source
from tests.support import finding

# Three rows are split 2 + 1, but their twelve targets 6 + 6.
START = """
torch.manual_seed(0)
words, tags, losses = torch.randint(50, (3, 4)), torch.randint(8, (3, 4)), []
x, y, mask = words, tags.view(-1), (tags > 2).view(-1)

def new_net(*more):
    return nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 8), *more).cuda()
"""

FLATTENED_EARLY = [
    ("model = nn.DataParallel(new_net())", "F.cross_entropy(scores.view(-1, 8), y.cuda())"),
    (
        "model = nn.DataParallel(new_net())",
        "(F.cross_entropy(scores.flatten(0, 1), target=y.cuda(), reduction='none') * mask.cuda()).sum() / mask.sum()",
    ),
    ("model = nn.DataParallel(new_net(nn.Flatten(0, 1)))", "F.cross_entropy(scores, y.cuda())"),
    (
        "model = nn.DataParallel(new_net(), dim=1)\nx, y = words.T, tags.T.reshape(-1)",
        "F.cross_entropy(scores.reshape(-1, 8), y.cuda())",
    ),
]

SECOND_WRAPPERS = """
inner = nn.DataParallel(new_net())
outer = nn.DataParallel(nn.Sequential(inner.module, nn.Tanh()), inner.device_ids)
outer(x).sum().backward()

net = new_net()
trained = nn.DataParallel(net)
evaluator = nn.DataParallel(trained.module)
trained(x).sum().backward()

chosen = nn.DataParallel(module=new_net() if losses else None)
chosen(x).sum().backward()

class AsksForItsType(nn.Sequential):
    def forward(self, x):
        return super().forward(x).to(next(self.parameters()).dtype)

nn.DataParallel(AsksForItsType(nn.Embedding(50, 4)).cuda())(x)
"""


def trial(set_up, loss):
    return f"{set_up}\nscores = model(x)\nloss = {loss}\nloss.backward()\nlosses.append(loss.item())\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source = START + "".join(trial(*pair) for pair in FLATTENED_EARLY) + SECOND_WRAPPERS
    return run_source(tmp_path_factory.mktemp("names"), source)


def usage_called(run, name):
    (usage,) = [usage for usage in usages(run) if run.excerpt(usage.typical.site).text.startswith(f"{name}(")]
    return usage


def test_targets_that_were_flattened_before_the_call_are_split_by_sample(run, tmp_path, capfd):
    source = START
    for (set_up, loss), usage in zip(FLATTENED_EARLY, usages(run), strict=False):
        call = usage.typical
        sites = {block.site for block in usage.trace.blocks if (block.call, block.phase) == (call.id, "loss")}
        cure = loss_inside_code(run, usage, call.outputs[0], list(sites))
        source += f"{trial(set_up, loss)}{cure}\nlosses.append(loss.item())\n"
    cured = run_source(tmp_path, f"{source}print(losses)", real_values=True)
    assert cured.script.error is None, cured.script.error
    losses = printed(capfd)
    assert len(losses) == 2 * len(FLATTENED_EARLY)
    assert losses[1::2] == pytest.approx(losses[::2], rel=1e-5)


def test_a_cure_for_a_second_wrapper_says_what_becomes_of_the_first(run):
    usage = usage_called(run, "outer")
    about = f"# `inner` (line {usage.wrapper.site.line - 1}) wraps the same weights:"
    for code in (ddp_code(run, usage), lean_ddp_code(run, Port([usage], None), sharded=False)):
        assert "nn.Sequential(inner.module, nn.Tanh()).cuda()" in code
        assert f'{about} give it device_ids=[int(os.environ["LOCAL_RANK"])].' in code
    assert f"{about} give it device_ids=[0]." in one_gpu_code(run, usage)
    embedding, linear = usage.wrapper.layers
    assert f"{about} call inner.module in its place." in wrap_rest_code(run, usage, [linear], [embedding])


def test_the_wrapper_that_is_trained_is_the_one_that_is_rebuilt(run):
    usage = usage_called(run, "trained")
    *_, rebuilt, note = one_gpu_code(run, usage).split("\n")
    assert rebuilt == "trained = nn.DataParallel(net, device_ids=[0])"
    assert note.startswith("# `evaluator`")
    embedding, linear = usage.wrapper.layers
    assert "write trained for trained.module" in wrap_rest_code(run, usage, [linear], [embedding])


def test_a_module_may_be_given_by_keyword_and_be_any_expression(run):
    code = lean_ddp_code(run, Port([usage_called(run, "chosen")], None), sharded=False)
    assert "(new_net() if losses else None).cuda()" in code
    assert "wraps the same weights" not in code


def test_a_numbered_layer_is_reached_by_its_index(run):
    assert "dtype = self[0].weight.dtype" in finding(run, "replica-has-no-parameters").fix
    assert submodule("self", "") == "self"
