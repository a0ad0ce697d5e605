import pytest

from tests.rules.fixing import memory_rules, run_source

SOURCE = """
import io
CURED = {cured}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.head = nn.AvgPool1d(64), nn.Linear(128, 4096)
        self.register_buffer("table", torch.zeros(2**24))

    def forward(self, x, y=None):
        logits = self.head(self.pool(x))
        return logits if y is None else F.cross_entropy(logits, y).reshape(1)

class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.wrapped = nn.DataParallel(Net())

    def forward(self, *inputs):
        return self.wrapped(*inputs)

model = Holder().cuda()
file = io.BytesIO()
torch.save(model.state_dict(), file)
file.seek(0)
checkpoint = torch.load(file, map_location="cpu" if CURED else None)
for step in range(3):
    x, y = torch.empty(4096, 8192, device="cpu" if CURED else "cuda"), torch.randint(4096, (4096,))
    loss = model(x, y).mean() if CURED else F.cross_entropy(model(x), y.cuda())
    loss.backward()
"""


def test_the_outlook_is_the_peak_of_the_script_with_every_fix(tmp_path):
    before, after = (run_source(tmp_path, SOURCE.format(cured=cured), gpus=4) for cured in (False, True))
    assert set(memory_rules(before)) == {"loss-on-output-device", "input-on-gpu0", "checkpoint-kept-on-gpu"}
    assert memory_rules(after) == []
    assert before.outlook.peak_allocated_bytes == pytest.approx(after.highest_peak, rel=0.05)
    assert before.outlook.imbalance == pytest.approx(after.imbalance, rel=0.1)
