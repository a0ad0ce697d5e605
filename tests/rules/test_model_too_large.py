from tests.rules.fixing import line_text, memory_rules, run_source, swap
from tests.support import MIB, finding

RULE = "model-too-large"

# 512 MiB of weights.
SOURCE = """
net = nn.Sequential(*(nn.Linear(4096, 4096, bias=False, device="meta") for _ in range(8))).to_empty(device="cpu")
model = nn.DataParallel(net).cuda()
for step in range(2):
    model.zero_grad()
    model(torch.randn(8, 4096)).sum().backward()
"""


def test_layers_placed_on_several_gpus_fit_where_replicas_do_not(tmp_path):
    before = run_source(tmp_path, SOURCE, gpu_memory=(800 * MIB,))
    found = finding(before, RULE)
    assert before.script.error.type == "OutOfMemoryError"
    assert found.severity == "error"
    assert "The weights take 512 MiB" in found.message

    after = run_source(tmp_path, swap(SOURCE, "model =", found.fix), gpu_memory=(800 * MIB,))
    assert after.script.error is None
    assert memory_rules(after) == []


def test_a_model_that_does_not_even_reach_the_gpu(tmp_path):
    run = run_source(tmp_path, SOURCE, gpu_memory=(300 * MIB,))
    found = finding(run, RULE)
    assert "DataParallel" in line_text(run, found)
    assert "The weights take 512 MiB" in found.message
    assert "at least 4 GPUs" in found.message


def test_a_validation_batch_that_does_not_fit_says_nothing_about_the_model(tmp_path):
    source = """
    model = nn.DataParallel(nn.Linear(64, 2**14)).cuda()
    for step in range(2):
        model(torch.randn(4, 64)).sum().backward()
    with torch.no_grad():
        model(torch.randn(2**15, 64))
    """
    run = run_source(tmp_path, source, gpu_memory=(400 * MIB,))
    assert run.ran_out_of_memory and finding(run, RULE) is None
