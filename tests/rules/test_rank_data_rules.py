"""ranks-read-same-data, and wrapper-bypassed under DistributedDataParallel."""

from tests.rules.scenarios import run_alone

SCRIPT = """
import tempfile
from torch.utils.data import DataLoader, DistributedSampler

def train(rank, store):
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group('nccl', f'file://{{store}}', rank=rank, world_size=2)
    torch.manual_seed(0)
    data = torch.randn(32, 16)
    model = nn.parallel.DistributedDataParallel(nn.Linear(16, 4).cuda(), device_ids=[rank])
    {sampler}
    {loader}
    for epoch in range(2):
        {each_epoch}
        for x in loader:
            {call}.sum().backward()
        with torch.no_grad():
            for x in DataLoader(data, batch_size=16):
                model(x.cuda())
    torch.distributed.destroy_process_group()

if __name__ == '__main__':
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (f'{{folder}}/store',), nprocs=2)
"""
CURED = {
    "sampler": "sampler = torch.utils.data.DistributedSampler(data)",
    "loader": "loader = DataLoader(data, batch_size=8, sampler=sampler)",
    "each_epoch": "sampler.set_epoch(epoch)",
    "call": "model(x.cuda())",
}
UNSHARDED = {"sampler": "", "loader": "loader = DataLoader(data, batch_size=8, shuffle=True)", "each_epoch": ""}


def findings(folder, **changes):
    run, found = run_alone(folder, SCRIPT.format(**{**CURED, **changes}), gpus=2)
    assert run.script.error is None, run.script.error
    return found


def test_ranks_with_the_same_batches(tmp_path):
    ((finding, line),) = findings(tmp_path, **UNSHARDED)
    assert (finding.rule, finding.severity, line.strip()) == ("ranks-read-same-data", "error", UNSHARDED["loader"])
    assert "All 2 ranks got identical batches of 8" in finding.message
    assert [line for line in finding.fix.split("\n") if not line.startswith("#")] == list(CURED.values())[:3]


def test_the_same_order_in_each_epoch(tmp_path):
    ((finding, line),) = findings(tmp_path, each_epoch="")
    assert (finding.rule, line.strip()) == ("ranks-read-same-data", "for x in loader:")
    assert finding.fix.endswith("loader.sampler.set_epoch(epoch)")


def test_training_through_module_leaves_the_ranks_apart(tmp_path):
    ((finding, _),) = findings(tmp_path, call="model.module(x.cuda())")
    assert (finding.rule, finding.severity) == ("wrapper-bypassed", "error")
    assert finding.fix == "model(x.cuda()).sum().backward()"


def test_the_cured_script_is_silent_although_every_rank_validates_on_everything(tmp_path):
    assert findings(tmp_path) == []


def test_ranks_that_take_their_own_share_of_one_batch_are_silent(tmp_path):
    assert findings(tmp_path, **UNSHARDED, call="model(x[rank::2].cuda())") == []
