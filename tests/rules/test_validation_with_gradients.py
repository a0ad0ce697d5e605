from tests.rules.fixing import assert_fixed, line_text, memory_rules, prose, run_source, swap
from tests.support import finding

RULE = "validation-with-gradients"

SOURCE = """
layers = [part for _ in range(6) for part in (nn.Linear(512, 512), nn.GELU())]
wrapped = nn.DataParallel(nn.Sequential(*layers, nn.Linear(512, 4))).cuda()
for step in range(2):
    wrapped(torch.randn(16384, 512)).square().mean().backward()
wrapped.eval()
judge = nn.Sequential(nn.Linear(4, 256), nn.GELU(), nn.Linear(256, 1)).cuda()
model = lambda inputs: judge(wrapped(inputs))
for batch in range(3):
    inputs = torch.randn(16384, 512)
    outputs = model(inputs)
    print(outputs.mean().item())
"""


def test_no_grad_saves_what_it_says_in_a_wrapper_and_outside_one(tmp_path):
    before = run_source(tmp_path, SOURCE)
    found = finding(before, RULE)
    assert memory_rules(before)[0] == RULE
    assert line_text(before, found).startswith("model =")
    assert f"train.py:{found.line}, called at" in prose(found.fix) and f"train.py:{found.line + 3}" in found.fix
    assert "6 forward passes" in found.message
    assert_fixed(before, run_source(tmp_path, swap(SOURCE, "outputs =", found.fix)), RULE)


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
