"""A transformer language model of any size, trained until it is stopped."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--build-on", choices=["cpu", "cuda"], default="cpu")
args = parser.parse_args()
VOCABULARY, LENGTH, BATCH = 32000, 128, 8

with torch.device(args.build_on):
    layer = nn.TransformerEncoderLayer(args.width, args.width // 64, 4 * args.width, batch_first=True)
    body = nn.TransformerEncoder(layer, args.layers)
    net = nn.Sequential(nn.Embedding(VOCABULARY, args.width), body, nn.Linear(args.width, VOCABULARY))
model = nn.DataParallel(net.cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH))
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).cuda().flatten())
    loss.backward()
    optimizer.step()
