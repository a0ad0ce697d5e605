from tests.rules.curing import assert_cured, line_text, memory_rules, run_source, swap
from tests.support import finding

RULE = "chained-wrappers"

SOURCE = """
encoder = nn.DataParallel(nn.Sequential(nn.Linear(64, 2048), nn.ReLU())).cuda()
head = nn.DataParallel(nn.Sequential(nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 4))).cuda()
# set-up
for step in range(3):
    x = torch.randn(32768, 64)
    features = encoder(x)
    scores = head(features)
    scores.square().mean().backward()
"""


def test_one_wrapper_around_both_saves_what_it_says(tmp_path):
    before = run_source(tmp_path, SOURCE)
    found = finding(before, RULE)
    assert memory_rules(before) == [RULE]
    assert line_text(before, found) == "scores = head(features)"

    set_up, use = found.fix.split("\n...\n")
    assert_cured(before, run_source(tmp_path, swap(swap(SOURCE, "features =", use, 2), "# set-up", set_up)), RULE)


def test_features_that_are_mixed_across_the_batch_in_between_must_be_gathered(tmp_path):
    run = run_source(tmp_path, SOURCE.replace("head(features)", "head(features - features.mean(0))"))
    assert RULE not in memory_rules(run)
