import pytest

from tests.rules.fixing import assert_fixed, line_text, memory_rules, run_source, swap
from tests.support import finding

RULE = "work-outside-wrapper"

DEEP = "nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 16)).cuda()"

NO_WRAPPER = f"""
net = {DEEP}
# set-up
for step in range(3):
    loss = F.cross_entropy(net(torch.randn(32768, 64).cuda()), torch.randint(16, (32768,)).cuda())
    loss.backward()
"""

FROZEN_CRITIC = f"""
generator = nn.DataParallel(nn.Linear(8, 64)).cuda()
net = {DEEP}.requires_grad_(False)
# set-up
for step in range(3):
    loss = net(generator(torch.randn(32768, 8))).square().mean()
    loss.backward()
"""


@pytest.mark.parametrize("source", [NO_WRAPPER, FROZEN_CRITIC], ids=["no wrapper", "frozen critic"])
def test_wrapping_the_module_saves_what_it_says(tmp_path, source):
    before = run_source(tmp_path, source)
    found = finding(before, RULE)
    assert memory_rules(before) == [RULE]
    assert "net(" in line_text(before, found)
    assert "32768 × 64" in found.message
    assert_fixed(before, run_source(tmp_path, swap(source, "# set-up", found.fix)), RULE)


def test_a_heavy_classifier_that_was_left_out_on_purpose_is_not_reported(tmp_path):
    run = run_source(
        tmp_path,
        """
        features = nn.DataParallel(nn.Linear(64, 4096)).cuda()
        classifier = nn.Sequential(nn.Linear(4096, 8192), nn.ReLU(), nn.Linear(8192, 10)).cuda()
        for step in range(3):
            classifier.zero_grad()
            classifier(features(torch.randn(256, 64))).square().mean().backward()
        """,
    )
    assert memory_rules(run) == ["memory-imbalance"]
    assert "MiB of parameter" in finding(run, "memory-imbalance").message
