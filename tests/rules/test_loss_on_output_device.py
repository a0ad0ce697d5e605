import pytest

from tests.rules.fixing import assert_fixed, code_in, line_text, memory_rules, paste, printed, prose, run_source
from tests.support import finding

RULE = "loss-on-output-device"

# 31 rows do not split evenly, and the second GPU gets most of the ignored targets.
SOURCE = """
torch.manual_seed(0)
inputs, targets = torch.randint(50, (31, 128)), torch.randint(1, 4000, (31, 128))
targets[20:, 16:] = 0
net = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 4000)).cuda()
model = nn.DataParallel(net)

class ByToken(nn.CrossEntropyLoss):
    def forward(self, scores, targets):
        return super().forward(scores.flatten(0, 1), targets.flatten())

{criterion}
# set-up
for step in range(3):
    loss = criterion(model(inputs), targets.cuda())
    loss.backward()
print(net[0].weight.grad.flatten().tolist())
"""

MASKED = """
model = nn.DataParallel(nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 20000)).cuda())
for step in range(3):
    tokens, targets, keep = (torch.randint(limit, (16, 128)) for limit in (100, 20000, 2))
    logits = model(tokens)
    loss = F.cross_entropy(logits[keep.cuda().to(torch.bool)], targets.cuda()[keep.cuda().to(torch.bool)])
    loss.backward()
"""


@pytest.mark.parametrize(
    "criterion",
    [
        "criterion = ByToken(ignore_index=0)",
        "criterion = ByToken(torch.rand(4000), ignore_index=0).cuda()",
        "criterion = lambda scores, targets: (scores.logsumexp(-1) - targets).square().mean()",
    ],
    ids=["ignored targets", "class weights", "samples"],
)
def test_the_example_saves_what_it_says_and_keeps_the_gradients(tmp_path, capfd, criterion):
    source = SOURCE.format(criterion=criterion)
    before = run_source(tmp_path, source, real_values=True)
    gradients, found = printed(capfd), finding(before, RULE)
    assert "scores" in line_text(before, found)
    assert "output_device=1 would only move them" in found.message

    after = run_source(tmp_path, paste(source, found.fix, "# set-up", "loss = criterion"), real_values=True)
    assert_fixed(before, after, RULE)
    assert printed(capfd) == pytest.approx(gradients, abs=1e-4 * max(map(abs, gradients)))
    assert finding(after, "mean-of-means") is None


def test_a_masked_loss_gets_no_example_that_would_miscount_it(tmp_path):
    fix = finding(run_source(tmp_path, MASKED), RULE).fix
    assert code_in(fix) == [] and "casts, masks and reshapes unchanged" in prose(fix)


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
