"""ranks-read-same-data, and wrapper-bypassed under DistributedDataParallel."""

from tests.rules.scenarios import Fault, net, scenario_tests

SCRIPT = net("""
    def forward(self, inputs):
        return self.layer(inputs)
    def encode(self, inputs):
        return self(inputs).tanh()
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
class Stream(IterableDataset):
    samples = torch.randn(32, 16)
    def __iter__(self):
        return iter(self.samples)
net, dataset, batch_size = Net().cuda(), Stream.samples, 8
model = nn.parallel.DistributedDataParallel(net, device_ids=[rank])
loader = DataLoader({loader})
for epoch in range(2):
    {each_epoch}
    for inputs in loader:
        inputs = inputs.cuda()
        outputs = {call}
        outputs.square().mean().backward()
    with torch.no_grad():
        for inputs in DataLoader(dataset, batch_size=16):
            model(inputs.cuda())
del outputs
""")
HEALTHY = {
    "loader": "dataset, batch_size, sampler=DistributedSampler(dataset)",
    "each_epoch": "loader.sampler.set_epoch(epoch)",
    "call": "model(inputs)",
}
UNSHARDED = {"loader": "dataset, batch_size, shuffle=True", "each_epoch": "pass"}


def program(**changes):
    return SCRIPT.format(**HEALTHY | changes)


def fault(rule, at, says, replaces, changes, **options):
    """Return a fault whose gradients, summed over all steps, should be one GPU's with both ranks' batch."""
    parts = HEALTHY | changes
    on_one_gpu = {f"DataLoader({parts['loader']})": "DataLoader(dataset, 16)", parts["each_epoch"]: "pass"}
    return Fault(rule, program(**changes), at, says, replaces, on_one_gpu=on_one_gpu, **options)


FAULTS = {
    "same_batches": fault(
        "ranks-read-same-data",
        "loader = DataLoader",
        ["All 2 ranks got identical batches of 8"],
        ["loader = ", "pass"],
        UNSHARDED,
    ),
    "same_stream": fault(
        "ranks-read-same-data",
        "loader = DataLoader",
        ["All 2 ranks got identical batches"],
        ["def __iter__"],
        {**UNSHARDED, "loader": "Stream(), batch_size"},
    ),
    "same_order_in_each_epoch": fault(
        "ranks-read-same-data",
        "for inputs in loader",
        ["2 epochs with the same seed"],
        ["pass"],
        {"each_epoch": "pass"},
        severity="warning",
        same_values=True,
    ),
    "training_through_module": fault(
        "wrapper-bypassed",
        "model.module.encode",
        ["never averaged"],
        ["def forward", "outputs = model."],
        {"call": "model.module.encode(inputs)"},
    ),
}

NEAR_MISSES = {
    "every_rank_validates_on_everything": program(),
    "ranks_take_their_share_of_one_batch": program(**UNSHARDED, call="model(inputs[rank::2])"),
}


TestScenarios = scenario_tests(FAULTS, NEAR_MISSES, ranks=2)
