"""Adam keeps two more copies of the weights, and DataParallel leaves them all on GPU 0.

dpdoctor profile sample_models/adam_state.py
dpdoctor profile sample_models/adam_state.py --cured

The cure here is an optimizer with no state. To keep Adam, see ddp_sharded_optimizer.py.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--cured", action="store_true")
parser.add_argument("--batch", type=int, default=1024)
args = parser.parse_args()

layers = [part for _ in range(16) for part in (nn.Linear(2048, 2048), nn.GELU())]
model = nn.DataParallel(nn.Sequential(*layers, nn.Linear(2048, 10))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01) if args.cured else torch.optim.Adam(model.parameters())
data = TensorDataset(torch.randn(8 * args.batch, 2048), torch.randint(10, (8 * args.batch,)))

for features, labels in DataLoader(data, args.batch):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(features), labels.cuda())
    loss.backward()
    optimizer.step()
