"""The rules' general examples leave a script's gradients as they were. Each rule's own tests check the saving.

All share one run, at sizes too small for a finding. The loss's example and the port to DDP have runs of their own.
"""

import pytest

from dpdoctor.rules.chained_wrappers import check as chained_wrappers
from dpdoctor.rules.cudnn_benchmark_repeated import check as cudnn_benchmark_repeated
from dpdoctor.rules.frozen_weights_replicated import check as frozen_weights_replicated
from dpdoctor.rules.input_on_gpu0 import check as input_on_gpu0
from dpdoctor.rules.large_linear import check as large_linear
from dpdoctor.rules.model_too_large import check as model_too_large
from dpdoctor.rules.tensors_kept_across_steps import check as tensors_kept_across_steps
from dpdoctor.rules.unequal_gpus import check as unequal_gpus
from dpdoctor.rules.unused_gathered_output import check as unused_gathered_output
from dpdoctor.rules.validation_with_gradients import check as validation_with_gradients
from dpdoctor.rules.work_outside_wrapper import check as work_outside_wrapper
from tests.rules.fixing import printed, run_source

START = """
from collections import OrderedDict

class WithExtra(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs), inputs * 2

results = []
"""

CASE = """
torch.manual_seed(0)
inputs, targets, criterion, kept = torch.randn(7, 3), torch.randn(7, 2), nn.MSELoss(), []
net = nn.Sequential(OrderedDict(body=nn.Linear(3, 4), tanh=nn.Tanh(), head=nn.Linear(4, 2))).cuda()
weights = list(net.parameters())
{source}
results.append(torch.cat([weight.grad.cpu().flatten() for weight in weights if weight.requires_grad]).tolist())
"""
WRAP = "model = nn.DataParallel(net)"
TRAIN = "criterion(model(inputs.cuda()), targets.cuda()).backward()"
CALL = "outputs = model(inputs)"

# The lines of a script, in which a pair is the original and the example that takes its place.
EXAMPLES = {
    "chained-wrappers": [
        "encoder, decoder = nn.DataParallel(net[:2]), nn.DataParallel(net.head)",
        ("outputs = decoder(encoder(inputs))", chained_wrappers.EXAMPLE),
        "criterion(outputs, targets.cuda()).backward()",
    ],
    "cudnn-benchmark-repeated": [("torch.backends.cudnn.benchmark = True", cudnn_benchmark_repeated.FIX), WRAP, TRAIN],
    "frozen-weights-replicated": ["net.body.requires_grad_(False)", WRAP, ("", frozen_weights_replicated.FIX), TRAIN],
    "input-on-gpu0": [
        WRAP,
        ("loss = criterion(model(inputs.cuda()), targets.cuda())", input_on_gpu0.EXAMPLE),
        "loss.backward()",
    ],
    "large-linear": [(WRAP, large_linear.EXAMPLE.format(devices=[0, 1], dim=0)), TRAIN],
    "model-too-large": [(WRAP, model_too_large.EXAMPLE.format(gpus=2)), TRAIN],
    "tensors-kept-across-steps": [
        WRAP,
        CALL,
        ("kept.append(outputs)", tensors_kept_across_steps.EXAMPLE),
        "criterion(outputs, targets.cuda() * kept[0].detach().cuda()).backward()",
    ],
    "unequal-gpus": [
        (WRAP, unequal_gpus.EXAMPLE.format(shares=[5, 2]) + unequal_gpus.WRAP.format(order=[1, 0], output=0, dim=0)),
        TRAIN,
    ],
    "unused-gathered-output": [
        "net = WithExtra(*net)",
        WRAP,
        ("", unused_gathered_output.EXAMPLE.format(keys="1")),
        "criterion(model(inputs)[0], targets.cuda()).backward()",
    ],
    "validation-with-gradients": [
        WRAP,
        (CALL, validation_with_gradients.EXAMPLE),
        "criterion(model(inputs + 1), outputs.detach()).backward()",
    ],
    "work-outside-wrapper": [("", work_outside_wrapper.EXAMPLE.format(devices=[0, 1])), "model = net", TRAIN],
}


def test_each_example_keeps_the_gradients(tmp_path, capfd):
    cases = [
        CASE.format(source="\n".join(line if isinstance(line, str) else line[side] for line in lines))
        for lines in EXAMPLES.values()
        for side in (0, 1)
    ]
    run = run_source(tmp_path, START + "".join(cases) + "print(results)", real_values=True)
    assert run.script.error is None, run.script.error
    results = printed(capfd)
    for rule, original, fixed in zip(EXAMPLES, results[::2], results[1::2], strict=True):
        assert any(original) and fixed == pytest.approx(original, rel=1e-4, abs=1e-7), rule
