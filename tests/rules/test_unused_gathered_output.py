from tests.rules.fixing import assert_fixed, line_text, memory_rules, run_source, swap
from tests.support import finding

RULE = "unused-gathered-output"

SOURCE = """
class Net(nn.Linear):
    def forward(self, x, y):
        logits = super().forward(x)
        loss = F.cross_entropy(logits, y).reshape(1)
        return loss, logits

net = Net(32, 8000)
model = nn.DataParallel(net).cuda()
# set-up
for step in range(3):
    losses, scores = model(torch.randn(4096, 32), torch.randint(8000, (4096,)))
    losses.mean().backward()
"""


def test_dropping_the_output_saves_what_it_says(tmp_path):
    before = run_source(tmp_path, SOURCE)
    found = finding(before, RULE)
    assert memory_rules(before) == [RULE]
    assert "`output[1]` (4096 × 8000, 125 MiB)" in found.message
    assert "model(" in line_text(before, found)
    assert_fixed(before, run_source(tmp_path, swap(SOURCE, "# set-up", found.fix)), RULE)


def test_a_target_that_the_model_returns_is_needed(tmp_path):
    run = run_source(
        tmp_path,
        """
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x), x.repeat(1, 250)

        model = nn.DataParallel(Net(32, 8000)).cuda()
        for step in range(3):
            prediction, target = model(torch.randn(4096, 32))
            F.l1_loss(prediction, target).backward()
        """,
    )
    assert RULE not in memory_rules(run)
