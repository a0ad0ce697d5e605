"""Trains with DataParallel, and prints each step's times as a line of JSON.

Usage: timed_steps.py resnet|transformer|tiny STEPS [--timed-until STEP] [--torch-profiler]
"""

import json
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

# The tracker times two steps, which is too few for a median.
if "--timed-until" in sys.argv and (tracker := sys.modules.get("dpdoctor.tracker.session")):
    tracker.TIMED_STEPS = range(tracker.TIMED_STEPS[0], int(sys.argv[sys.argv.index("--timed-until") + 1]) + 1)
if "--torch-profiler" in sys.argv:
    profiler = torch.profiler.profile(profile_memory=True, with_stack=True)
    profiler.start()

for _ in range(steps):
    before = time.perf_counter()
    # The tracker does its bookkeeping here, as a step begins.
    optimizer.zero_grad()
    started = time.perf_counter()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    loss.item()
    now = time.perf_counter()
    print(json.dumps({"step": now - started, "whole": now - before, "ended": time.time()}), flush=True)

if "--torch-profiler" in sys.argv:
    # Stopping it would take minutes, and only the steps are measured.
    os._exit(0)
