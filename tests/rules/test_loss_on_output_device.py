import pytest

from tests.rules.curing import assert_cured, line_text, memory_rules, printed, run_source, swap
from tests.support import finding

RULE = "loss-on-output-device"

# 31 rows do not split evenly, and the second GPU gets most of the ignored targets.
START = """
torch.manual_seed(0)
words, tags = torch.randint(50, (31, 128)), torch.randint(1, 4000, (31, 128))
tags[20:, 16:] = 0

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 4000)

    def forward(self, words, with_hidden=False):
        hidden = self.embed(words)
        return (self.head(hidden), hidden) if with_hidden else self.head(hidden)

net = Net().cuda()
"""
END = "print(net.embed.weight.grad.flatten().tolist())\n"

FUNCTION_WITH_CRITERION = """
def train(model, criterion, words, tags):
    # set-up
    for step in range(3):
        scores = model(words)
        loss = criterion(scores.view(-1, 4000), tags.to("cuda").view(-1))
        loss.backward()

train(nn.DataParallel(net), nn.CrossEntropyLoss(torch.rand(4000), ignore_index=0).cuda(), words, tags)
"""

CLASS_WITH_DICT_BATCHES = """
class Trainer:
    def __init__(self):
        self.model = nn.DataParallel(net)
        # set-up

    def step(self, batch):
        scores, hidden = self.model(batch["words"], with_hidden=True)
        each = F.cross_entropy(scores.flatten(0, 1), batch["tags"].cuda().flatten(), reduction="none")
        loss = (each * batch["mask"].cuda().flatten()).sum() / batch["mask"].cuda().sum()
        loss.backward()

trainer = Trainer()
for step in range(3):
    trainer.step({"words": words, "tags": tags, "mask": (tags > 0).float()})
"""

AMP_WITH_ACCUMULATION = """
model = nn.DataParallel(net)
# set-up
batch, accumulate = {"words": words}, 2
for step in range(4):
    if step % accumulate == 0:
        net.zero_grad()
    with torch.autocast("cuda"):
        loss = F.cross_entropy(model(**batch).flatten(0, 1), tags.cuda().flatten(), ignore_index=0) / accumulate
    (loss * 1024).backward()
"""


@pytest.mark.parametrize(
    ("loop", "first", "lines", "tolerance"),
    [
        (FUNCTION_WITH_CRITERION, "scores =", 2, 1e-4),
        (CLASS_WITH_DICT_BATCHES, "scores,", 3, 1e-4),
        (AMP_WITH_ACCUMULATION, "loss =", 1, 2e-2),
    ],
    ids=["function", "class", "amp"],
)
def test_the_cure_saves_what_it_says_and_keeps_the_gradients(tmp_path, capfd, loop, first, lines, tolerance):
    source = START + loop + END
    before = run_source(tmp_path, source, real_values=True)
    gradients, found = printed(capfd), finding(before, RULE)
    assert "cross_entropy" in line_text(before, found) or "criterion" in line_text(before, found)
    assert "output_device=1 would only move the pile" in found.message

    set_up, use = found.fix.split("\n...\n")
    after = run_source(tmp_path, swap(swap(source, first, use, lines), "# set-up", set_up), real_values=True)
    assert_cured(before, after, RULE)
    assert printed(capfd) == pytest.approx(gradients, abs=tolerance * max(gradients))
    assert finding(after, "mean-of-means") is None


def test_a_loss_that_compares_samples_with_each_other_must_stay_outside(tmp_path):
    run = run_source(
        tmp_path,
        """
        model = nn.DataParallel(nn.Linear(64, 128)).cuda()
        for step in range(3):
            codes = model(torch.randn(8192, 64))
            F.cross_entropy(codes @ codes.T, torch.arange(8192).cuda()).backward()
        """,
    )
    assert memory_rules(run) == ["memory-imbalance"]
    assert "MiB of loss" in finding(run, "memory-imbalance").message
