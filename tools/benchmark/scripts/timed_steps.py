"""Trains with DataParallel, and prints the time at which each step ends.

Usage: timed_steps.py resnet|transformer|tiny STEPS [STEP AFTER WHICH TORCH.PROFILER STARTS]
"""

import os
import sys
import time

import torch
from torch import nn

kind, steps = sys.argv[1], int(sys.argv[2])
if kind == "resnet":
    from torchvision.models import resnet50

    net, inputs, classes = resnet50(), torch.randn(128, 3, 224, 224), 1000
elif kind == "transformer":
    body = nn.TransformerEncoder(nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True), 12)
    net = nn.Sequential(nn.Embedding(30000, 768), body, nn.Linear(768, 2), nn.Flatten())
    inputs, classes = torch.randint(30000, (64, 256)), 512
else:
    net, inputs, classes = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), torch.randn(64, 64), 10
model = nn.DataParallel(net).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
inputs, labels = inputs.pin_memory(), torch.randint(classes, (len(inputs),)).cuda()

profiled_after = int(sys.argv[3]) if sys.argv[3:] else None

for step in range(steps):
    if step == profiled_after:
        profiler = torch.profiler.profile(profile_memory=True, with_stack=True)
        profiler.start()
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    loss.item()
    print("ended", time.time(), flush=True)

if profiled_after is not None:
    # Stopping it would take minutes, and only the steps are measured.
    os._exit(0)
