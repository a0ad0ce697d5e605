"""Why GPU 0 fills up: every GPU's logits are gathered there, and the loss is computed there too.

dpdoctor profile sample_models/language_model.py
dpdoctor profile sample_models/language_model.py --cured
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

VOCABULARY, WIDTH, LENGTH = 32000, 256, 256


class WithLoss(nn.Module):
    """The fix: each GPU turns its own logits into one number, and only the numbers are gathered."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, tokens, targets):
        logits = self.net(tokens)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum").reshape(1)


parser = argparse.ArgumentParser()
parser.add_argument("--cured", action="store_true")
parser.add_argument("--batch", type=int, default=32)
args = parser.parse_args()

layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
net = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.TransformerEncoder(layer, 4), nn.Linear(WIDTH, VOCABULARY))
model = nn.DataParallel(WithLoss(net) if args.cured else net).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for text in DataLoader(torch.randint(VOCABULARY, (8 * args.batch, LENGTH + 1)), args.batch):
    tokens, targets = text[:, :-1], text[:, 1:]
    optimizer.zero_grad()
    if args.cured:
        loss = model(tokens, targets).sum() / targets.numel()
    else:
        logits = model(tokens)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.cuda().flatten())
    loss.backward()
    optimizer.step()
