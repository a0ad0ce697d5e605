from tests.rules.fixing import assert_fixed, memory_rules, prose, run_source
from tests.support import finding

RULE = "uneven-split"

SOURCE = """
model = nn.DataParallel(nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 1))).cuda()
loader = torch.utils.data.DataLoader(torch.randn(15, 4096, 8), batch_size=5)
for x in loader:
    model(x).mean().backward()
"""


def test_an_idle_gpu_is_reported_and_a_short_last_batch_is_not(tmp_path):
    before = run_source(tmp_path, SOURCE, gpus=4)
    found = finding(before, RULE)
    assert "cut into 2 + 2 + 1, so GPU 3 gets none" in found.message
    assert "4 or 8" in found.message
    assert "a batch of 4 or 8 in place of 5, in the loader at" in prose(found.fix)

    # The fixed script's last batch has three rows.
    after = run_source(tmp_path, SOURCE.replace("batch_size=5", "batch_size=4"), gpus=4)
    assert_fixed(before, after, RULE)
    assert memory_rules(after) == []
