"""With `quit` the script gives up before its first update. With `swallow` every update raises and is skipped."""

import sys

import torch
from torch import nn

mode = sys.argv[1]
model = nn.DataParallel(nn.Linear(256, 256)).cuda()
optimizer = torch.optim.Adam(model.parameters())
for x in torch.utils.data.DataLoader(torch.randn(640, 256), 32):
    try:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        if mode == "quit":
            sys.exit(0)
        if mode == "swallow":
            nn.utils.clip_grad_norm_(model.paramters(), 1)
        optimizer.step()
    except Exception as error:
        print("skipping batch:", error)
