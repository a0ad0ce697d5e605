"""The loss inside the wrapper, so that no GPU ever holds the whole batch's logits.

Each replica returns the sum of its losses and the number of targets that it counted. A mean of the replicas'
means would be wrong here twice over: the chunks are unequal, and so is their padding.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY, LENGTH, PADDING = 4000, 64, 0


def build_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, VOCABULARY))


def build_loader():
    random = torch.Generator().manual_seed(1)
    text = torch.randint(1, VOCABULARY, (78, LENGTH + 1), generator=random)
    lengths = torch.randint(2, LENGTH, (78, 1), generator=random)
    text[torch.arange(LENGTH + 1) >= lengths] = PADDING
    # The last batch has 14 rows, which four GPUs get as 4 + 4 + 4 + 2.
    return DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), batch_size=32)


class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, tokens, targets):
        logits = self.net(tokens)
        total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="sum")
        # Do not return the logits as well: they would be gathered after all.
        return total.reshape(1), (targets != PADDING).sum().reshape(1)


def train():
    net = build_net().cuda()
    model = nn.DataParallel(WithLoss(net))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for tokens, targets in build_loader():
        optimizer.zero_grad()
        # Both stay on the host. The wrapper copies each chunk straight to its GPU.
        totals, counts = model(tokens, targets)
        loss = totals.sum() / counts.sum()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")
    return net


if __name__ == "__main__":
    train()
