"""The proof runs on a smaller batch where the script's own costs much."""

import dataclasses

import pytest

from dpdoctor.codemod import proof_cost
from dpdoctor.codemod.base import Patch
from dpdoctor.codemod.coverage import Coverage
from dpdoctor.codemod.experiment.conditions import uneven_chunks
from dpdoctor.codemod.proof_cost import Workload
from dpdoctor.commands.profile import Runner
from dpdoctor.commands.proof import Original, Prover
from dpdoctor.commands.settings import Options
from dpdoctor.launch.target import parse_target
from dpdoctor.units import GIB
from tests.support import write_script

HEAVY = Workload(60.0, 10 * GIB, 0, 0, processes=1, rows=16, replicas=4, samples=16)


@pytest.mark.parametrize(
    ("changes", "uneven", "expected"),
    [
        ({}, True, (5, 2)),
        ({}, False, (4, 2)),
        ({"replicas": 1}, True, (2, 1)),
        ({"rows": 512, "samples": 256}, True, (20, 4)),
        ({"rows": 4, "samples": 4}, True, None),
        ({"seconds": 1.0, "growing_bytes": GIB}, True, None),
    ],
)
def test_the_batch_is_the_largest_cheap_one_that_leaves_each_gpu_two_rows(changes, uneven, expected):
    smaller = dataclasses.replace(HEAVY, **changes).smaller(uneven)
    assert (smaller and (smaller.samples, smaller.replicas)) == expected
    if smaller and uneven and smaller.replicas > 1:
        chunks = uneven_chunks(smaller.samples, smaller.replicas)
        assert max(chunks) > min(chunks) >= 2


def test_three_rows_come_first_only_where_five_take_too_much_memory():
    assert [size and size.samples for size in HEAVY.sizes(True)] == [3, 5, None]
    assert [size and size.samples for size in dataclasses.replace(HEAVY, growing_bytes=GIB).sizes(True)] == [5, None]


SCRIPT = """
    model = nn.DataParallel(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(torch.randn(64, 4), 32):
        model(x.view(ROWS, 4)).sum(1).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("rows", "is_smaller"), [("-1", True), ("32", False)])
def test_a_script_that_needs_its_batch_keeps_it(tmp_path, monkeypatch, rows, is_smaller):
    monkeypatch.setattr(proof_cost, "_BYTES", 0)
    target, said = parse_target([str(write_script(tmp_path, SCRIPT.replace("ROWS", rows)))]), []
    runner = Runner.prepare(target, Options("simulated", 4, steps=1), said.append)
    run = runner.observe(runner.job(target, "discard"))
    verdict = Prover(runner, target).prove(Original({}, Coverage([])), {}, Patch("", {}, joins_chunks=True), run, False)
    assert verdict.outcome == "agrees" and "unequal chunks" in verdict.text
    assert ("a batch of 3 instead of 32 on 2 GPUs" in verdict.text) == is_smaller
    assert "of host memory" in said[-1]
