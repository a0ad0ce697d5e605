from tests.rules.fixing import assert_fixed, line_text, memory_rules, run_source, swap
from tests.support import finding

RULE = "checkpoint-kept-on-gpu"
ON_HOST = 'map_location="cpu"'

SOURCE = """
import io

def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file

model = nn.DataParallel(nn.Sequential(nn.Linear(2048, 4096), nn.Linear(4096, 2048))).cuda()
checkpoint = torch.load(saved({"model": model.state_dict()}), "cuda:0")
model.load_state_dict(checkpoint["model"])
# set-up
for step in range(3):
    model.zero_grad()
    model(torch.randn(64, 2048)).sum().backward()
"""


def test_loading_to_the_host_saves_what_it_says(tmp_path):
    before = run_source(tmp_path, SOURCE)
    found = finding(before, RULE)
    assert "torch.load" in line_text(before, found)
    assert "4 tensors (64 MiB)" in found.message
    assert ON_HOST in found.fix
    assert_fixed(before, run_source(tmp_path, SOURCE.replace('"cuda:0"', ON_HOST)), RULE)


def test_a_deleted_checkpoint_and_loaded_data_are_not_reported(tmp_path):
    set_up = "del checkpoint\ndata = torch.load(saved(torch.zeros(9000, 2048).cuda()))"
    assert RULE not in memory_rules(run_source(tmp_path, swap(SOURCE, "# set-up", set_up)))
