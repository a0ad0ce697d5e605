"""A job whose steps repeat, but for its surprises.

Usage: steady.py dp|single range|loader|while STEPS [SURPRISE STEP]...
"""

import sys

import torch
from torch import nn

wrapper, loop, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
surprises = dict(zip(map(int, sys.argv[5::2]), sys.argv[4::2], strict=True))
WIDTH, kept = 1 << 16, []


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        if surprises.get(step) == "error":
            raise ValueError("caught")
        if surprises.get(step) == "hidden":
            torch.empty(1 << 26, device=x.device)
        return x * self.weight


net = nn.Sequential(Scale(), nn.ReLU()).cuda()
model = nn.DataParallel(net, [0, 1]) if wrapper == "dp" else net
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
step, last = 0, None


def train(x):
    global step, last
    step += 1
    optimizer.zero_grad()
    try:
        last = model(x.cuda())
    except ValueError:
        return
    last.sum().backward()
    optimizer.step()
    if surprises.get(0) == "leak":
        kept.append(last.detach() + 1)
    if surprises.get(step) == "validation":
        model.eval()
        with torch.no_grad():
            model(torch.ones(96, WIDTH).cuda())
        model.train()


def batch(number):
    return torch.ones(64 if surprises.get(number) == "larger" else 16, WIDTH)


if loop == "loader":
    for x in torch.utils.data.DataLoader(range(1, steps + 1), None, collate_fn=batch):
        train(x)
elif loop == "range":
    for number in range(steps):
        train(batch(number + 1))
else:
    while step < steps:
        train(batch(step + 1))
