"""A batch of 30 split 4 + 13 + 13, for three GPUs of which the first has least room.

The outputs are gathered in order and the loss is computed from all of them, so the gradients are those of one
GPU. A loss inside the wrapper would have to return sums and counts, as in loss_inside.py.
"""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel._functions import Scatter
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import DataLoader, TensorDataset


class UnevenDataParallel(nn.DataParallel):
    """`shares` has one number for each GPU. A batch of any size is cut in those proportions."""

    def __init__(self, module, shares, device_ids=None):
        super().__init__(module, device_ids or list(range(len(shares))))
        self.shares = shares

    def split(self, value):
        if not torch.is_tensor(value):
            return [value] * len(self.shares)
        rows, total = value.size(self.dim), sum(self.shares)
        # A set, so that a very short batch uses fewer GPUs and none gets an empty chunk.
        ends = sorted({-(-rows * end // total) for end in accumulate(self.shares)})
        sizes = [end - start for start, end in pairwise([0, *ends])]
        return Scatter.apply(self.device_ids[: len(sizes)], sizes, self.dim, value)

    def scatter(self, inputs, kwargs, device_ids):
        values, layout = tree_flatten((inputs, kwargs))
        calls = [tree_unflatten(list(call), layout) for call in zip(*map(self.split, values), strict=False)]
        return [inputs for inputs, _ in calls], [kwargs for _, kwargs in calls]


def build_net():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 10))


def build_loader():
    random = torch.Generator().manual_seed(1)
    images, labels = torch.randn(70, 3, 32, 32, generator=random), torch.randint(10, (70,), generator=random)
    return DataLoader(TensorDataset(images, labels), batch_size=30)


def train():
    net = build_net().cuda()
    model = UnevenDataParallel(net, shares=[4, 13, 13])
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for images, labels in build_loader():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels.cuda())
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")
    return net


if __name__ == "__main__":
    train()
