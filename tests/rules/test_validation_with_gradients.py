from tests.rules.curing import assert_cured, line_text, memory_rules, run_source, swap
from tests.support import finding

RULE = "validation-with-gradients"

SOURCE = """
layers = [part for _ in range(6) for part in (nn.Linear(512, 512), nn.GELU())]
model = nn.DataParallel(nn.Sequential(*layers, nn.Linear(512, 4))).cuda()
for step in range(2):
    model(torch.randn(16384, 512)).square().mean().backward()
model.eval()
judge = nn.Sequential(nn.Linear(4, 256), nn.GELU(), nn.Linear(256, 1)).cuda()
for batch in range(3):
    scores = judge(model(torch.randn(16384, 512)))
    print(scores.mean().item())
"""


def test_no_grad_saves_what_it_says_in_a_wrapper_and_outside_one(tmp_path):
    before = run_source(tmp_path, SOURCE)
    found = finding(before, RULE)
    assert memory_rules(before)[0] == RULE
    assert line_text(before, found).startswith("scores =")
    assert "6 forward passes" in found.message
    assert_cured(before, run_source(tmp_path, swap(SOURCE, "scores =", found.fix)), RULE)


def test_passes_whose_backward_comes_later_or_is_prevented_by_a_crash_are_not_reported(tmp_path):
    run = run_source(
        tmp_path,
        """
        model = nn.DataParallel(nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 4))).cuda()
        for step in range(3):
            loss = sum(model(torch.randn(8192, 64)).sum() for _ in range(3 + step))
            assert step < 2
            loss.backward()
        """,
    )
    assert run.script.error.type == "AssertionError"
    assert memory_rules(run) == []
