"""Does the same job again and again: with a sound tracker, with one that fails here and there, and with a dead one."""

import io
import json
import os

import sabotage
import torch
from torch import nn

KEYWORDS = dict.fromkeys(["original", "module", "wrapper", "optimizer", "tensor", "as_written"], 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.passes = nn.Linear(4, 3), 0

    def forward(self, x, lengths, fails=None, **keywords):
        assert keywords == KEYWORDS
        self.passes += lengths[0] + sum(lengths)
        if fails == "replica":
            raise ValueError("the script's own")
        return 1.5 if fails == "gather" else self.layer(x)


class Steps(torch.optim.SGD):
    def __init__(self, parameters, **keywords):
        super().__init__(parameters, 0.1)

    def step(self, **keywords):
        super().step()


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__


def job():
    torch.manual_seed(0)
    model, head = nn.DataParallel(module=Net()).cuda(), nn.Linear(3, 3).cuda()
    optimizer = Steps(model.parameters(), **KEYWORDS)
    seen = []
    for x in torch.utils.data.DataLoader(dataset=torch.randn(8, 4), batch_size=4):
        optimizer.zero_grad()
        x = x.to(tensor=head.weight)
        output = model(x, [1] * 4, **KEYWORDS)
        loss = output.square().mean() + head(output.detach()).sum() + model.module.layer(x).sum()
        torch.autograd.backward(tensors=loss)
        optimizer.step(**KEYWORDS)
        seen.append(loss.item())
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    state = torch.load(f=file)
    model.load_state_dict(state_dict=state)
    model.passes = 7
    os.environ["UNRELATED"] = "1"
    with torch.no_grad():
        seen.append(model.eval()(x, [1] * 4, **KEYWORDS).tolist())
    seen += [error_of(model, x, [1] * 4, fails, **KEYWORDS) for fails in ("replica", "gather")]
    seen += [error_of(model.module.load_state_dict, state), model.module.passes]
    return seen


results = [job()]
sabotage.begin()
for _ in range(20):
    results.append(job())
sabotage.always = True
results.append(job())
print(json.dumps({"results": results, "failed": sorted({name for name, *_ in sabotage.failed})}))
