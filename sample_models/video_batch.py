"""A batch that is moved to GPU 0 stays there whole, although GPU 0 works on only its own part.

dpdoctor profile sample_models/video_batch.py
dpdoctor profile sample_models/video_batch.py --cured
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--cured", action="store_true")
parser.add_argument("--batch", type=int, default=32)
args = parser.parse_args()

net = nn.Sequential(nn.AvgPool3d((1, 8, 8)), nn.Conv3d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten())
model = nn.DataParallel(nn.Sequential(net, nn.Linear(16, 7))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
clip = torch.rand(3, 16, 224, 224)

for clips, labels in DataLoader([(clip, index % 7) for index in range(8 * args.batch)], args.batch):
    if not args.cured:
        # The fix is to leave this out: given a host tensor, the wrapper sends each GPU its own chunk.
        clips = clips.cuda()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(clips), labels.cuda())
    loss.backward()
    optimizer.step()
