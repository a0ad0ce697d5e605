"""Each sample trains on simulated GPUs, and then the same steps run on the CPU with no wrapper."""

from tests.rules.fixing import memory_rules, on_ranks, run_source
from tests.support import SAMPLES

COMPARE = """
import sys
sys.path.insert(0, {folder!r})
import {name} as sample

trained, plain = sample.train(), sample.build_net()
optimizer = torch.optim.{optimizer}
for inputs, targets in {batches}:
    optimizer.zero_grad()
    F.cross_entropy(plain(inputs).flatten(0, -2), targets.flatten(), ignore_index={ignored}).backward()
    optimizer.step()
for ours, theirs in zip(trained.parameters(), plain.parameters()):
    assert theirs.grad.abs().max() > 0
    torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=0, atol=2e-3 * theirs.grad.abs().max().item())
"""


def comparison(name, optimizer="SGD(plain.parameters(), lr=0.1)", batches="sample.build_loader()", ignored=-100):
    return COMPARE.format(folder=str(SAMPLES), name=name, optimizer=optimizer, batches=batches, ignored=ignored)


def chunks(run):
    return [list(call.inputs[0].chunks.values()) for call in run.processes[0].calls]


def test_loss_inside_is_right_with_unequal_chunks_and_padding(tmp_path):
    run = run_source(tmp_path, comparison("loss_inside", ignored=0), gpus=4, real_values=True)
    assert run.script.error is None, run.script.error
    assert chunks(run)[-1] == [4, 4, 4, 2]
    assert [found.rule for found in run.findings if found.kind != "speed"] == []


def test_uneven_split_gives_the_gradients_of_one_gpu(tmp_path):
    run = run_source(tmp_path, comparison("uneven_split"), gpus=3, real_values=True)
    assert run.script.error is None, run.script.error
    assert chunks(run) == [[4, 13, 13], [4, 13, 13], [2, 4, 4]]
    assert [found.rule for found in run.findings if found.kind != "speed"] == []


def test_ddp_with_a_sharded_optimizer_gives_the_gradients_of_one_gpu(tmp_path):
    # A sampler for one rank yields the rows in the order in which the ranks' samplers deal them out.
    batches = """(
        batch for epoch in range(2) for data in [sample.build_data()]
        for batch in torch.utils.data.DataLoader(data, 64, sampler=sample.DistributedSampler(data, 1, 0, seed=epoch))
    )"""
    source = comparison("ddp_sharded_optimizer", "Adam(plain.parameters(), lr=1e-3)", batches)
    run = run_source(tmp_path, on_ranks(source), real_values=True)
    assert run.script.error is None, run.script.error
    assert memory_rules(run) == []
    whole = 2 * sum(run.processes[0].optimizers[0].parameter_sizes)
    for device in run.devices:
        assert 0 < sum(row.bytes for row in device.at_peak if row.category == "optimizer-state") < 0.6 * whole
