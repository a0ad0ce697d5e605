import pytest

from tests.support import finding, line_of, profile_file, write_script

RULE = "gradients-kept-through-forward"

# The first layers have the weights, and the last have the activations. So the peak is at the end of the forward pass.
SCRIPT = """
    import sys
    net = nn.Sequential(nn.Linear(4096, 4096), nn.Unflatten(1, (4096, 1)), nn.Upsample(256)).cuda()
    optimizer, how = torch.optim.SGD(net.parameters(), 0.1), sys.argv[1]
    for step in range(4):
        if how != "late":
            optimizer.zero_grad(set_to_none=how == "early")
        out = net(torch.zeros(16, 4096, device="cuda"))
        loss = (out + out.detach() * 2).sum()
        del out
        if how == "late":
            net.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.fixture(scope="module")
def early(tmp_path_factory):
    path = write_script(tmp_path_factory.mktemp("clearing"), SCRIPT)
    return path, profile_file(path, "early", gpus=1)


@pytest.mark.parametrize(("how", "line"), [("late", "net.zero_grad"), ("zeros", "set_to_none")])
def test_it_names_the_call_and_promises_what_an_early_one_saves(early, how, line):
    path, fixed = early
    run = profile_file(path, how, gpus=1)
    found = finding(run, RULE)
    assert (found.severity, found.line) == ("warning", line_of(path, line))
    assert found.saves_bytes == pytest.approx(run.highest_peak - fixed.highest_peak, rel=0.02)
    assert finding(fixed, RULE) is None
