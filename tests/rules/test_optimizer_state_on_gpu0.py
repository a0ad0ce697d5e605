from tests.rules.fixing import (
    assert_fixed,
    code_in,
    line_text,
    memory_rules,
    prose,
    run_printed_launch,
    run_source,
    swap,
)
from tests.support import finding

RULE = "optimizer-state-on-gpu0"

SOURCE = """
net = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12)))
model = nn.DataParallel(net).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1)
# shard
for step in range(3):
    optimizer.zero_grad()
    model(torch.randn(64, 2048).cuda()).square().mean().backward()
    optimizer.step()
"""


def test_the_port_to_a_sharded_optimizer_saves_what_it_says(tmp_path):
    before = run_source(tmp_path, SOURCE)
    found = finding(before, RULE)
    assert memory_rules(before) == [RULE] and found.ports_to == "DDP"
    assert "AdamW" in line_text(before, found)
    assert "in batches of 32 samples" in prose(found.fix)

    start, wrap, shard, *_saving = code_in(found.fix)
    ported = swap(swap(SOURCE, "model =", f"{start}\n{wrap}"), "# shard", shard).replace("randn(64", "randn(32")
    after = run_printed_launch(tmp_path, ported, found.fix)
    assert_fixed(before, after, RULE)
    assert memory_rules(after) == []


def test_state_that_is_small_beside_the_activations_is_not_mentioned(tmp_path):
    source = SOURCE.replace("2048, 2048", "512, 512").replace("64, 2048", "65536, 512")
    run = run_source(tmp_path, source)
    assert not {RULE, "gradients-reduced-on-gpu0"} & set(memory_rules(run))
